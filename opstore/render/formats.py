"""Writing a table in the format that was asked for."""

lazy from typing import TextIO

lazy from opstore.render import machine, plain
lazy from opstore.render.terminal import write_terminal
lazy from opstore.table import Table

FORMATS = ("text", "csv", "tsv", "json", "xml", "markdown")


def render_table(table: Table, format_name: str, output: TextIO) -> None:
    """Write `table` in one of `FORMATS`. Text on a terminal is coloured and fitted."""
    if format_name == "text" and output.isatty():
        write_terminal(table, output)
    elif format_name == "text":
        plain.write_text(table, output)
    elif format_name == "markdown":
        plain.write_markdown(table, output)
    elif format_name in ("csv", "tsv"):
        machine.write_separated(table, output, "," if format_name == "csv" else "\t")
    else:
        {"json": machine.write_json, "xml": machine.write_xml}[format_name](table, output)
