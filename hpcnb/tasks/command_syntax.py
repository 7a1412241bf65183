"""The syntax of the commands of `hpcnb-task`."""

from hpcnb.tasks.errors import TaskError

# Each argument has the name of its field in tasks.proto.
COMMAND_SYNTAX = {
    "assign": "[COUNT]",
    "queue": "ID BUNDLE QUEUED_FROM",
    "receive": "[INSTANCE] [LEASE]",
    "finish": "ID",
    "cancel": "ID",
    "requeue": "ID",
    "add_dependency": "PARENT CHILD",
    "remove_dependency": "PARENT CHILD",
    "renew": "ID LEASE",
    "status": "[ID]",
}


def parse_command(command_line: list[str]) -> tuple[str, dict[str, str | float]]:
    """Return the command's name, and its arguments by field name."""
    name, *arguments = command_line
    if name not in COMMAND_SYNTAX:
        raise TaskError(f"unknown command {name!r}; the commands are {', '.join(COMMAND_SYNTAX)}")
    parameters = COMMAND_SYNTAX[name].split()
    required_parameters = [parameter for parameter in parameters if "[" not in parameter]
    if not len(required_parameters) <= len(arguments) <= len(parameters):
        raise TaskError(f"wrong number of arguments; usage: {name} {COMMAND_SYNTAX[name]}")
    field_names = [parameter.strip("[]").lower() for parameter in parameters]
    return name, {
        field_name: _parse_argument(field_name, text)
        for field_name, text in zip(field_names, arguments, strict=False)
    }


def _parse_argument(field_name: str, text: str) -> str | float:
    if field_name in ("bundle", "instance"):
        return text
    try:
        number = float(text) if field_name == "lease" else int(text)
    except ValueError:
        expected_type = "a number of seconds" if field_name == "lease" else "an integer"
        raise TaskError(
            f"{field_name.upper()} must be {expected_type}, not {text[:40]!r}"
        ) from None
    if not abs(number) < 2**62:  # the negated form also rejects NaN
        raise TaskError(f"{field_name.upper()} is out of range: {text[:40]}")
    return number
