"""Print the script that completes opstore, optime and opannotate in a shell."""

from argparse import ArgumentParser

import shtab

from opstore.cli.help import build_command_parser, build_opstore_parser
from opstore.cli.options import BY
from opstore.cli.parser import Arguments, Command, build_choice_error
from opstore.cli.registry import SHORTCUTS

_SHELLS = ("bash", "zsh", "fish")
_FIRST_COLUMN = "--format tsv 2>/dev/null | tail -n +2 | cut -f1"
# shtab has bash treat the words as paths, and so enter directories, if this name holds `_file`.
_FUNCTION = "_opstore_sessions_or_files"
_SESSIONS = {
    "bash": _FUNCTION,
    "zsh": _FUNCTION,
    "fish": f"(opstore ls {_FIRST_COLUMN}; __fish_complete_path (commandline -ct))",
}
# A session's name may hold anything, and bash would expand it, so only plain ones are offered.
_PREAMBLES = {
    "bash": f"""{_FUNCTION}() {{
  local name n store=()
  for ((n = 1; n < COMP_CWORD - 1; n++)); do
    [[ ${{COMP_WORDS[n]}} == --store ]] || continue
    [[ ${{COMP_WORDS[n+1]}} == = ]] && ((n++))
    store=(--store "${{COMP_WORDS[n+1]/#\\~/$HOME}}")
  done
  opstore ls "${{store[@]}}" {_FIRST_COLUMN} | grep -v '[^[:alnum:]_.+@-]' |
    while read -r name; do [[ $name == "$1"* ]] && echo "$name"; done
  compgen -f -- "$1"
}}""",
    "zsh": f'{_FUNCTION}() {{ compadd -- ${{(f)"$(opstore ls {_FIRST_COLUMN})"}}; _files }}',
}
_VALUE_COMPLETERS = {"FILE": shtab.FILE, "DIR": shtab.DIRECTORY, "AFTER": _SESSIONS}
_POSITIONAL_COMPLETERS = {"import": shtab.FILE, "record": shtab.FILE, "manual": shtab.DIRECTORY}
_NO_COMPLETION = ("epoch", "events", "doctor")


def _add_completers(parser: ArgumentParser, name: str) -> None:
    for action in parser._actions:
        if completer := _VALUE_COMPLETERS.get(str(action.metavar)):
            vars(action)["complete"] = completer
        elif action.metavar == BY.value:
            action.choices = ("image", "comm", "pid", "tid", "cpu", "cgroup", "session")
    if name == "completion":
        parser.add_argument("shell", choices=_SHELLS)
    elif name not in _NO_COMPLETION:
        vars(parser.add_argument("words", nargs="*"))["complete"] = _POSITIONAL_COMPLETERS.get(
            name, _SESSIONS
        )


def run_command(args: Arguments) -> None:
    """Run the command that the module docstring describes."""
    if (shell := args.positionals[0]) not in _SHELLS:
        raise build_choice_error("the shell", _SHELLS, shell)
    top, commands = build_opstore_parser()
    shortcuts = [(name, build_command_parser(program, name)) for program, name in SHORTCUTS.items()]
    for name, parser in [*commands.items(), *shortcuts]:
        _add_completers(parser, name)
    for parser in [top, *(parser for _, parser in shortcuts)]:
        print(shtab.complete(parser, shell, preamble=_PREAMBLES.get(shell, "")))


COMMAND = Command(
    run_command, "bash|zsh|fish", [], "source <(opstore completion bash)", positional_range=(1, 1)
)
