"""A run's `command.sh`, which records each step that fails and can also be run manually."""

import functools
import re
import shlex

from hpcnb.errors import Error
from hpcnb.experiment.literals import list_missing_names
from hpcnb.experiment.shell import add_step_checks, find_variable_names, is_plain_command
from hpcnb.experiment.shell_hooks import remove_guards
from hpcnb.experiment.values import PARENTS_ARGUMENT
from hpcnb.runs import script_functions as functions
from hpcnb.runs.dist_qsub_variables import render_dist_qsub_variables
from hpcnb.runs.layout import CALL_VARIABLE, DISPLACED_SCRIPT_FILE, LOG_FILE, SCRIPT_FILE
from hpcnb.runs.outcome import KILLED_STATUS, VERBATIM_PREFIX
from hpcnb.runs.variables import RunVariables, build_assignment_variables, render_variables
from hpcnb.system.log import log_os_errors
from hpcnb.system.process_tags import TAG_VARIABLE
lazy from hpcnb.ledger.manifest import RunAssignment
lazy from hpcnb.runs.container import wrap_in_container

# Begins a `Program.script` that calls today's functions. Any other is recomputed from its command.
STORED_SCRIPT_PREFIX = "# hpcnb checks: 2\n"

PARENTS_MODULE = "hpcnb.api.parent_runs"  # the program of a function that takes `parent_runs`

# Without -P, bash checks each component of the path, which on NFS costs two requests.
_INITIALIZATION = f"""cd -P -- "${{0%{SCRIPT_FILE}}}." || exit
[[ ! ${TAG_VARIABLE} ]] || ulimit -Sx "${TAG_VARIABLE}"
"""
# bash reads a script line by line, so a program could rewrite it. A sourced file is read at once.
_SELF_SOURCING = '[[ $hpcnb_pid == "$$" ]] || { hpcnb_pid=$$; . "$0"; }\n'
_MODULE_SETUP = """type module &>/dev/null || for hpcnb_file in /etc/profile.d/*mod*.sh; do
  . "$hpcnb_file" 2>/dev/null || true
done
"""
_FUNCTION_EXPORT_PATTERN = re.compile(r"\b(?:export -f|(?:declare|typeset) -(?:fx|xf)|set -a)")
_ERROR_TRAP_USE_PATTERN = re.compile(r"\b(?:source|eval|set)\b|(?<![\w./])\.\s")
_SCRIPT_FILES = (SCRIPT_FILE, DISPLACED_SCRIPT_FILE)
_SHEBANG = "#!/usr/bin/env bash\n"
_CLAIM_PREFIX = "# hpcnb claim: "  # identifies the attempt in a directory, wherever that is moved
_ATTEMPT_PREFIX = "# hpcnb attempt: "


def render_setup_preamble(text: str) -> str:
    """Return the lines that define the shell functions which `text` may expect of a login shell."""
    return _MODULE_SETUP if "module" in text or "ml " in text else ""


def _list_preamble_sections(body: str) -> list[tuple[str, object]]:
    """Return each section of the preamble, and whether `body` needs it."""
    has_checks, has_jobs = "hpcnb_check" in body, "hpcnb_reap_jobs" in body
    has_error_trap = "hpcnb_handle_error" in body
    # An ERR trap keeps bash from replacing a subshell by its last program, for `kill $!` to reach.
    needs_error_trap = _ERROR_TRAP_USE_PATTERN.search(body) if has_jobs else has_checks
    return [
        (_INITIALIZATION, True),
        (render_setup_preamble(body), True),
        (functions.RECORD_FUNCTION, "hpcnb_" in body),
        (functions.CHECK_FUNCTION, has_checks and LOG_FILE not in body),
        (functions.SYNCING_CHECK_FUNCTION, has_checks and LOG_FILE in body),
        (functions.CONDITION_FUNCTION, "hpcnb_check_condition" in body),
        (functions.UNSET_FUNCTION, "hpcnb_unset" in body),
        (functions.JOB_FUNCTIONS, has_jobs),
        (functions.STAGE_FUNCTIONS, "hpcnb_start_stage" in body),
        (functions.ERROR_FUNCTION, needs_error_trap or has_error_trap),
        (functions.USER_ERROR_TRAP_SETUP, has_error_trap),
        (functions.ERROR_TRAP, needs_error_trap and not has_error_trap),
        (functions.EXPORT_FUNCTIONS, _FUNCTION_EXPORT_PATTERN.search(body)),
        (functions.TERMINATION_TRAP, True),
    ]


@functools.lru_cache(maxsize=256)
def _render_sections(command: str, setup: str) -> tuple[str, str, frozenset[str]]:
    """Return the text before the variables, the text after them, and the variables it reads."""
    body = command
    if setup:
        checked_setup = _add_checks(setup, "true" if is_plain_command(setup) else command)
        body = f"hpcnb_in_setup=1\n{checked_setup}\nhpcnb_in_setup=\n{body}"
    preamble = "".join(text for text, is_needed in _list_preamble_sections(body) if is_needed)
    referenced_names = frozenset(find_variable_names(body))
    ending = "{ exit; } 2>/dev/null\n" if "hpcnb_" in body else "exit\n"  # hidden from `set -x`
    if "\n" in body or body.lstrip()[:1] in "#":
        return f"{_SELF_SOURCING}{preamble}\n", f"{body}\n{ending}", referenced_names
    return f"{preamble}\n", f"{{ {body}\n}}; {ending}", referenced_names


@functools.lru_cache(maxsize=256)
def _add_checks(text: str, context: str) -> str:
    try:
        return add_step_checks(text, context)
    except Error as error:  # it was submitted by a version that had another parser
        reason = f"{VERBATIM_PREFIX}hpcnb cannot parse its steps ({error}); put them in a script"
        return f"hpcnb_record 1 {shlex.quote(reason)}; exit 1"


def render_script(
    command: str,
    setup: str,
    variables: RunVariables,
    assignment: RunAssignment | None = None,
    call_text: str = "",
) -> str:
    """Return the script for a command that has its step checks."""
    preamble, body, referenced_names = _render_sections(command, setup)
    for name in list_missing_names(variables.run.as_typed):
        body = remove_guards(body, name)
    if assignment:
        record = assignment.record
        header = f"{_CLAIM_PREFIX}{record.claim_name}\n{_ATTEMPT_PREFIX}{record.attempt}\n"
        preamble = header + preamble
        if assignment.group.settings.execution.max_mem_request:  # the retry repeats later steps
            preamble += f"{functions.EXIT_STATUS_VARIABLE}={KILLED_STATUS}\n"
        preamble += render_dist_qsub_variables(assignment, referenced_names)
    if call_text:
        preamble += f"export {CALL_VARIABLE}={shlex.quote(call_text)}\n"
    return f"{_SHEBANG}{preamble}{render_variables(variables, referenced_names)}{body}"


def has_single_step(assignment: RunAssignment) -> bool:
    """Return whether the script runs one program, whose exit status shows any failure."""
    program = assignment.program
    is_plain = bool(program.function) or is_plain_command(program.command)
    return is_plain and not assignment.group.settings.execution.setup


def takes_parent_runs(assignment: RunAssignment) -> bool:
    is_argument = PARENTS_ARGUMENT in assignment.program.arguments
    return is_argument and PARENTS_ARGUMENT not in assignment.spec.parameters


def render_run_script(assignment: RunAssignment, call_text: str = "") -> str:
    program, setup = assignment.program, assignment.group.settings.execution.setup
    if program.function:
        module = PARENTS_MODULE if takes_parent_runs(assignment) else "hpcnb.engine.function"
        command = f"{shlex.quote(assignment.python)} -P -m {module}"
    elif program.script.startswith(STORED_SCRIPT_PREFIX) and not setup:
        command = program.script.removeprefix(STORED_SCRIPT_PREFIX)
    else:
        command = _add_checks(program.command, setup)
    if assignment.group.settings.files.container_image:
        command, setup = wrap_in_container(assignment, command, setup)
    variables = build_assignment_variables(assignment)
    return render_script(command, setup, variables, assignment, call_text)


def _read_header(run_directory: str, prefix: str, file_names: tuple[str, ...]) -> str:
    for name in file_names:
        path = f"{run_directory}/{name}"
        with (
            log_os_errors(f"read {path}", FileNotFoundError, NotADirectoryError),
            open(path, errors="replace") as file,
        ):
            for line in file.read(1024).split("\n")[1:3]:
                if line.startswith(prefix):
                    return line.removeprefix(prefix)
    return ""


def read_claim_name(run_directory: str, file_names: tuple[str, ...] = _SCRIPT_FILES) -> str:
    """Return the claim of the last segment that ran in a directory, or "" if it is unknown."""
    return _read_header(run_directory, _CLAIM_PREFIX, file_names)


def read_attempt_number(run_directory: str) -> int | None:
    text = _read_header(run_directory, _ATTEMPT_PREFIX, _SCRIPT_FILES)
    return int(text) if text.isdecimal() else None
