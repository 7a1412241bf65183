"""The variables that a job of dist_qsub had, from its scripts and from Torque."""

import re
import shlex
lazy from collections.abc import Set

lazy from hpcnb.ledger.manifest import RunAssignment

# Each value is shell text, in which `{setting}` is quoted. An empty one has no equivalent here.
DIST_QSUB_VARIABLES = {
    "PBS_O_WORKDIR": "{project_directory}",
    "PBS_ARRAYID": "{seed}",
    "STARTSEED": "0",  # so that `seed` is STARTSEED + PBS_ARRAYID
    "PBS_JOBID": "${{HPCNB_JOB_ID:-$$}}.{seed}",
    "TMPDIR": '$(mkdir -p .hpcnb-tmp && echo "$PWD/.hpcnb-tmp")',  # a job had its own
    "JOBTARGET": "{run}",
    "CONFIGDIR": "{config_dir}",
    **dict.fromkeys(("JOBNAME", "PBS_JOBNAME"), "{name}"),
    **dict.fromkeys(("TARGETDIR", "DEST_DIR"), "${{HPCNB_DEST_DIR:-${{PWD%/*}}}}"),
    **dict.fromkeys(("PBS_NUM_PPN", "PBS_NP"), "{ppn}"),
    **dict.fromkeys(("PBS_O_LOGNAME", "USER", "LOGNAME"), "$(id -un)"),
    **{f"PBS_O_{name}": f"${name}" for name in ("HOME", "PATH", "SHELL", "LANG", "MAIL")},
    "PBS_O_HOST": "$HOSTNAME",
    "PBS_NUM_NODES": "{nodes}",
    "CPR": "{cpr}",
    **dict.fromkeys(("JOBSEEDS", "JOBCOMMAND", "LSTRING", "EMAILSCRIPT", "USESCRATCH"), ""),
    **dict.fromkeys(("DIST_QSUB_DIR", "QSUB_DIR", "QSUB_FILE", "MAX_QUEUE", "BLCR_WAIT_SEC"), ""),
    **dict.fromkeys(("PBS_QUEUE", "PBS_O_QUEUE", "PBS_WALLTIME"), ""),
}
_OVERRIDDEN_NAMES = ("PBS_O_WORKDIR", "PBS_ARRAYID")  # PBS's own describe hpcnb's job, not the run


def render_dist_qsub_variables(assignment: RunAssignment, referenced_names: Set[str]) -> str:
    """Return the lines that set those which the run reads, unless it tests whether they are set."""
    if not (names := sorted(DIST_QSUB_VARIABLES.keys() & referenced_names)):
        return ""
    spec, group, settings = assignment.spec, assignment.group, assignment.group.settings
    values = {
        "project_directory": group.project_directory or ".",
        "config_dir": settings.files.config_dir or ".",
        "run": assignment.record.run,
        "name": spec.name,
        "seed": spec.seed,
        "ppn": settings.allocation.ppn,
        "nodes": settings.allocation.nodes,
        "cpr": int(settings.planning.cpr),
    }
    quoted_values = {key: shlex.quote(str(value)) for key, value in values.items()}
    text, lines = f"{settings.execution.setup}\n{assignment.program.command}", []
    for name in names:
        if not re.search(rf'\$\{{{name}:?[-+=?]|\s-[nzv] "?\$?\{{?{name}\b', text):
            condition = "" if name in _OVERRIDDEN_NAMES else f"[[ ${{{name}+1}} ]] || "
            value = DIST_QSUB_VARIABLES[name].format_map(quoted_values)
            lines.append(f"{condition}export {name}={value}\n")
    return "".join(lines)
