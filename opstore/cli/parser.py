"""Commands and options as data, and the loop that reads arguments against them.

Building an argparse parser takes longer than all the rest of optime, so argparse only writes help.
"""

lazy from collections.abc import Callable, Sequence
lazy from typing import Any

from opstore.errors import UsageError, format_suggestion


def build_choice_error(subject: str, choices: Sequence[str], text: str) -> UsageError:
    """Return the error for a `text` that is not one of `choices`."""
    return UsageError(
        f"{subject} is one of {', '.join(choices)}; not {text!r}. {format_suggestion(text, choices)}"
    )


class Option:
    """A flag if it has no `value`, which names its argument in the help."""

    def __init__(
        self,
        name: str,
        help: str,
        value: str = "",
        short: str = "",
        convert: Callable[[str], object] = str,
        default: object = None,
        choices: Sequence[str] = (),
        repeats: bool = False,
        aliases: Sequence[str] = (),
    ) -> None:
        self.name = name
        self.help = help
        self.value = value
        self.convert = convert
        self.default = () if repeats else default if value else False
        self.choices = choices
        self.repeats = repeats
        self.spellings = [*([f"-{short}"] if short else []), *(f"--{n}" for n in (name, *aliases))]

    def parse_value(self, text: str) -> object:
        """Return the converted value of `text`, or raise `UsageError`."""
        if self.choices and text not in self.choices:
            raise build_choice_error(f"--{self.name}", self.choices, text)
        try:
            return self.convert(text)
        except ValueError:
            raise UsageError(
                f"{text!r} is not a valid value for --{self.name} {self.value}"
            ) from None


_VERBOSE = Option("verbose", "log each file that is tried, and the traceback of a bug")
_HELP = Option("help", "show this help", short="h")


class Arguments:
    """Has an attribute for each option. `positionals` are the other arguments."""

    def __init__(self) -> None:
        self.positionals: list[str] = []
        self.given_options: list[tuple[str, str | None]] = []
        """The long name of each option in the order given, with its text unless it is a flag."""

    def format_options(self, is_included: Callable[[str], bool]) -> list[str]:
        """Return the given options whose long name `is_included`, as command-line arguments."""
        argv = []
        for name, text in self.given_options:
            if is_included(name):
                argv += [f"--{name}"] if text is None else [f"--{name}", text]
        return argv

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the command has no option {name!r}")


class Command:
    """What a command accepts, and the function that runs it."""

    def __init__(
        self,
        run: Callable[[Arguments], int | None],
        usage: str,
        options: Sequence[Option],
        example: str,
        positional_range: tuple[int, int | None] = (0, None),
        runs_program: bool = False,
        failure_status: int = 1,
    ) -> None:
        self.run = run
        self.usage = usage
        self.options = [*options, _VERBOSE, _HELP]
        self.example = example
        self.positional_range = positional_range
        self.runs_program = runs_program
        self.failure_status = failure_status

    def parse_arguments(self, argv: Sequence[str]) -> Arguments:
        """Return the options and positional arguments in `argv`, or raise `UsageError`."""
        options_by_spelling = {
            spelling: option for option in self.options for spelling in option.spellings
        }
        arguments, pending = Arguments(), list(reversed(argv))
        values = {option: option.default for option in self.options}
        while pending:
            argument = pending.pop()
            is_option = argument.startswith("-") and argument != "-"
            if argument == "--" or (self.runs_program and not is_option):
                arguments.positionals += [argument] * (argument != "--") + pending[::-1]
                break
            if not is_option:
                arguments.positionals.append(argument)
                continue
            if f"-{argument}" in options_by_spelling:
                # Read as a short option, -inclusive would be -i nclusive.
                raise UsageError(f"there is no option {argument}. Did you mean -{argument}?")
            is_long = argument.startswith("--")
            spelling, has_value, attached = (
                argument.partition("=") if is_long else (argument[:2], argument[2:], argument[2:])
            )
            if not (option := options_by_spelling.get(spelling)):
                raise UsageError(
                    f"there is no option {spelling}. {format_suggestion(spelling, options_by_spelling)}"
                )
            if not option.value:
                if is_long and has_value:
                    raise UsageError(f"{spelling} takes no value")
                pending += [f"-{attached}"] if attached else []
                values[option] = True
                arguments.given_options.append((option.name, None))
                continue
            if not has_value and not pending:
                raise UsageError(f"{spelling} needs a value: {option.value}")
            text = attached if has_value else pending.pop()
            arguments.given_options.append((option.name, text))
            value = option.parse_value(text)
            values[option] = (*values[option], value) if option.repeats else value  # type: ignore[misc]
        vars(arguments).update({option.name.replace("-", "_"): v for option, v in values.items()})
        min_count, max_count = self.positional_range
        count = len(arguments.positionals)
        if not arguments.help and (
            count < min_count or (max_count is not None and count > max_count)
        ):
            raise UsageError(f"expected {self.usage or 'no arguments'}")
        return arguments
