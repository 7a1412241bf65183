"""Checking commands before anything is submitted: their syntax, and the variables they read."""

import subprocess
from collections.abc import Iterable, Mapping

from hpcnb.errors import CommandError, Error
from hpcnb.experiment.shell import CheckedText, add_checks, is_plain_command
from hpcnb.runs.script import STORED_SCRIPT_PREFIX
from hpcnb.service.variable_check import VariableChecker


def _find_syntax_errors(scripts: Iterable[str]) -> str:
    text = "\n\n".join(scripts).encode(errors="replace")
    process = subprocess.run(["bash", "-O", "extglob", "-n"], input=text, capture_output=True)
    return process.stderr.decode(errors="replace") if process.returncode else ""


def _build_syntax_error(command: str, location: str, parser_message: str) -> Error:
    if message := _find_syntax_errors([command]).partition("\n")[0].rpartition(": ")[2]:
        return CommandError(f"{location}: the command is not valid bash: {message}", command)
    advice = "put it in a script in config_dir"
    message = f"{location}: hpcnb cannot parse the command's steps ({parser_message}); {advice}"
    return CommandError(message, command)


def _add_checks(command: str, context: str, location: str) -> CheckedText:
    try:
        return add_checks(command, context)
    except Error as error:
        raise _build_syntax_error(command, location, str(error)) from None


def build_checked_scripts(
    locations: Mapping[tuple[str, str], str], variable_checker: VariableChecker
) -> dict[str, str]:
    """Return the text to store for each command. `locations` names each command and its `setup`."""
    scripts: dict[str, str] = {}
    parsed_texts: list[tuple[str, str, str]] = []  # checked text, original and location

    def check_text(text: str, context: str, location: str) -> str:
        checked = _add_checks(text, context, location)
        variable_checker.check_variables(checked, text, location)
        if is_plain_command(text):
            return text
        parsed_texts.append((checked.text, text, location))
        return STORED_SCRIPT_PREFIX + checked.text

    checked_setups = {""}
    for (command, setup), location in locations.items():
        is_new_setup = setup not in checked_setups
        if is_new_setup:
            checked_setups.add(setup)
            _add_checks(setup, "", "setup")
        script = check_text(command, setup, location)
        # With a `setup`, the engine adds the checks, since they depend on it.
        if not setup or command not in scripts:
            scripts[command] = command if setup else script
        if is_new_setup:
            check_text(setup, command, "setup")
    # One call of bash checks all scripts. After an error, bisection finds the command.
    while parsed_texts and _find_syntax_errors(entry[0] for entry in parsed_texts):
        if len(parsed_texts) == 1:
            raise _build_syntax_error(*parsed_texts[0][1:], "bash rejects their checks")
        first_half = parsed_texts[: len(parsed_texts) // 2]
        has_error = _find_syntax_errors(entry[0] for entry in first_half)
        parsed_texts = first_half if has_error else parsed_texts[len(first_half) :]
    return scripts
