"""The lines of `command.sh` that execute the command in its `container_image`.

The script runs twice. On the host, it runs `setup`, which may load Apptainer's module, and then
replaces itself with the container. Inside that, it skips both and runs the command with its checks.
"""

import os
import shlex
import sys

from hpcnb.experiment.file_versions import is_system_path
from hpcnb.runs.layout import SCRIPT_FILE
lazy from hpcnb.ledger.manifest import RunAssignment

RUNTIME_PROGRAMS = ("apptainer", "singularity")
# They catch the checkpoint signal too, and `starter` would forward it to the run's shell.
RUNTIME_PROCESS_NAMES = ("starter", "starter-suid", "squashfuse", "squashfuse_ll", "fuse-overlayfs")
_MARKER_VARIABLE = "HPCNB_IN_CONTAINER"
_IMAGE_DIRECTORIES = frozenset(("/", "/usr", "/usr/local", "/opt", "/var"))
_NO_RUNTIME_MESSAGE = "container_image needs apptainer on PATH; load it in the setting setup"
# --mount takes CSV, so unlike --bind it allows commas and colons in a path. Without --userns, root
# needs every capability, which it lacks inside another container.
_LAUNCH_TEMPLATE = r"""if [[ ! ${{{marker}-}} ]]; then
  hpcnb_runtime=$({lookups}) ||
    {{ echo "hpcnb: {message}" >&2; exit 127; }}
  hpcnb_options=() hpcnb_directory=${{HPCNB_RUN_DIR:-$PWD}} hpcnb_quote='"' hpcnb_mounted=
  for hpcnb_path in {paths} \
      "${{TMPDIR-}}" "${{HPCNB_DEST_DIR-}}" "${{hpcnb_directory%/*}}"; do
    [[ $hpcnb_path == /?* && -e $hpcnb_path && $hpcnb_mounted != *"<$hpcnb_path>"* ]] || continue
    hpcnb_mounted+="<$hpcnb_path>"
    hpcnb_path=${{hpcnb_path//$hpcnb_quote/$hpcnb_quote$hpcnb_quote}}
    hpcnb_options+=(--mount "type=bind,\"src=$hpcnb_path\",\"dst=$hpcnb_path\"")
  done
  ((EUID)) || hpcnb_options+=(--userns)
{gpu_options}  {marker}=1 exec "$hpcnb_runtime" --quiet exec "${{hpcnb_options[@]}}" \
    {image} bash "$hpcnb_directory/{script}"
fi
unset {marker}
"""
_GPU_OPTIONS = """  [[ ! -e /dev/kfd ]] || hpcnb_options+=(--rocm)
  [[ -e /dev/kfd && ! -e /dev/nvidiactl ]] || hpcnb_options+=(--nv)
"""


def can_mount_directory(directory: str) -> bool:
    """Return False if the host's directory would hide the image's own software."""
    return directory not in _IMAGE_DIRECTORIES and not is_system_path(f"{directory}/")


def _list_mounted_directories(assignment: RunAssignment) -> list[str]:
    files, sources = assignment.group.settings.files, assignment.sources
    named_paths = (os.path.join(files.dest_dir, path) for path in sources.files)
    directories = {files.config_dir or "", assignment.group.project_directory}
    directories.update(os.path.dirname(os.path.normpath(path)) for path in named_paths)
    if assignment.program.function:
        for python in (assignment.python, os.path.realpath(assignment.python)):
            directories.add(os.path.dirname(os.path.dirname(python)))
        package_directory = os.path.dirname(os.path.dirname(__file__))
        directories.update((sys.base_prefix, package_directory, *sys.path))
    # In sorted order, a directory is mounted before those in it.
    return sorted(filter(can_mount_directory, filter(os.path.isabs, directories)))


def wrap_in_container(assignment: RunAssignment, command: str, setup: str) -> tuple[str, str]:
    """Return the command, which has its checks, and the setup of a run with an image."""
    settings = assignment.group.settings
    launch_lines = _LAUNCH_TEMPLATE.format(
        marker=_MARKER_VARIABLE,
        lookups=" || ".join(f"type -P {program}" for program in RUNTIME_PROGRAMS),
        message=_NO_RUNTIME_MESSAGE,
        paths=shlex.join(_list_mounted_directories(assignment)),
        gpu_options=_GPU_OPTIONS if settings.allocation.gpus else "",
        image=shlex.quote(settings.files.container_image or ""),
        script=SCRIPT_FILE,
    )
    host_setup = setup and f"if [[ ! ${{{_MARKER_VARIABLE}-}} ]]; then :\n{setup}\nfi"
    return launch_lines + command, host_setup
