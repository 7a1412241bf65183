"""Rejecting a variable that nothing can define, before anything is submitted."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable

from hpcnb.errors import CommandError, find_similar_name
from hpcnb.experiment.literals import NULL_LITERALS, RunValues, parse_literals
from hpcnb.experiment.settings import Settings
from hpcnb.experiment.shell import CheckedText
from hpcnb.runs.dist_qsub_variables import DIST_QSUB_VARIABLES

_RUN_NAMES = frozenset(("seed", "name", *Settings().to_values()))
_BASH_VARIABLE_PATTERN = re.compile(
    r"_|BASH\w*|COPROC|DIRSTACK|EPOCH(REALTIME|SECONDS)|E?UID|FUNCNAME|GROUPS|HOSTNAME|HOSTTYPE|IFS"
    r"|LINENO|MACHTYPE|MAPFILE|OLDPWD|OPT(ARG|ERR|IND)|OSTYPE|PATH|PIPESTATUS|PPID|PS4|PWD|S?RANDOM"
    r"|REPLY|SECONDS|SHELL|SHELLOPTS|SHLVL|TERM|HOME"
)
# Set by hpcnb, a scheduler or an MPI launcher. One that is unset when it is read fails the run.
_JOB_VARIABLE_PATTERN = re.compile(
    r"(HPCNB|SLURMD?|SRUN|PBS|MOAB|_CONDOR|SGE|LSB|PMIX?|OMPI)_\w+|\w+_(THREADS|VISIBLE_DEVICES)"
    r"|JOB_(ID|NAME)|NSLOTS|NHOSTS|NQUEUES|NCPUS|QUEUE|PE|PE_HOSTFILE|ENVIRONMENT|BATCH_SYSTEM"
    r"|TMP|TEMP|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|XDG_RUNTIME_DIR"
)
# These can define any variable, and so can a function that the environment exports.
_SOURCING_PROGRAMS = frozenset(
    ("source", ".", "eval", "module", "ml", "conda", "mamba", "micromamba", "spack")
)


class VariableChecker:
    """A parameter that some runs of a command have is optional in its other runs."""

    def __init__(self, list_runs: Callable[[], Iterable[tuple[str, RunValues]]]) -> None:
        """`list_runs` returns the command and the values of each requested or submitted run."""
        self._list_runs = list_runs

    @functools.cached_property
    def _names_by_command(self) -> dict[str, set[str]]:
        names_by_command = defaultdict[str, set[str]](set)
        for command, run in self._list_runs():
            names_by_command[command].update(run.parameters)
            for name, literal in parse_literals(run.as_typed).items():
                if literal in NULL_LITERALS:
                    names_by_command[command].add(name)
        return names_by_command

    def check_variables(self, checked: CheckedText, command: str, location: str) -> None:
        """Raise `CommandError` for the first variable of `command` that is never set."""
        names = [name for name in checked.required_names if not _is_predefined(name)]
        if not names or any(map(_can_define_variables, checked.program_names)):
            return
        if (parameters := self._names_by_command.get(command)) is None:  # it is a `setup`
            parameters = {*names for names in self._names_by_command.values()}
        for name in names:
            if name not in parameters:
                candidates = {*parameters, *_RUN_NAMES, *checked.assigned_names, *os.environ}
                advice = _format_advice(name, candidates, {*parameters, "seed", "name"})
                message = f"{location}: ${name} is not a parameter, and nothing sets it; {advice}"
                raise CommandError(message, command)


def _is_predefined(name: str) -> bool:
    return bool(
        name in _RUN_NAMES
        or name in os.environ
        or name in DIST_QSUB_VARIABLES
        or _BASH_VARIABLE_PATTERN.fullmatch(name)
        or _JOB_VARIABLE_PATTERN.fullmatch(name)
    )


def _can_define_variables(program: str) -> bool:
    exported_names = (f"BASH_FUNC_{program}%%", f"BASH_FUNC_{program}()")
    return program in _SOURCING_PROGRAMS or any(name in os.environ for name in exported_names)


def _format_advice(name: str, candidates: set[str], parameters: set[str]) -> str:
    if prefixes := [key for key in parameters if name.startswith(f"{key}_")]:
        prefix = max(prefixes, key=len)
        return f"did you mean ${{{prefix}}}{name.removeprefix(prefix)}?"
    same_letters = (key for key in sorted(parameters) if key.lower() == name.lower())
    if match := next(same_letters, "") or find_similar_name(name, candidates, cutoff=0.65):
        return f"did you mean ${match}?"
    return f"write ${{{name}:-}} if it may be empty, or ${{{name}:?}} if only the node sets it"
