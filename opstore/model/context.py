"""Who was running when a sample was taken."""

from opstore.model.record import Record

NO_ID = -1


type LabelValue = str | list[int | str]
"""Text, or a number and its unit."""


def format_label_values(values: str | list[LabelValue]) -> str:
    """Return the text by which a sample label is selected and shown."""
    if not isinstance(values, list):
        return str(values)
    return ",".join(
        [str(value[0] if value and isinstance(value, list) else value) for value in values]
    )


class Context(Record):
    """A field that was not recorded is empty, or `NO_ID`."""

    comm: str = ""
    pid: int = NO_ID
    tid: int = NO_ID
    cpu: int = NO_ID
    cgroup: str = ""
    labels: str = ""
    """The sample's labels as a JSON object, or empty. A value is text or a list of `LabelValue`."""


CONTEXT_FIELDS = Context._fields
NO_CONTEXT = Context()
