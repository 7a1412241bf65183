"""The GPUs that an engine may assign, and the variables that restrict a run to some of them."""

import functools
import glob
import itertools
import re
import shutil
import subprocess
lazy from collections.abc import Mapping, Sequence

import msgspec

from hpcnb.system import files
from hpcnb.system.log import log_debug

_CUDA_VARIABLE = "CUDA_VISIBLE_DEVICES"
_ROCR_VARIABLE = "ROCR_VISIBLE_DEVICES"
# On AMD's GPUs, these hold indexes into the devices that ROCR_VISIBLE_DEVICES selects.
_RUNTIME_VARIABLES = ("HIP_VISIBLE_DEVICES", _CUDA_VARIABLE, "GPU_DEVICE_ORDINAL")
_INTEL_VARIABLE = "ZE_AFFINITY_MASK"
_NO_DEVICE_PATTERN = re.compile(r"|-\d+|none|void|NoDevFiles", re.IGNORECASE)
_AMD_TOPOLOGY_DIRECTORY = "/sys/class/kfd/kfd/topology/nodes"
_QUERY_TIMEOUT_SECONDS = 60


class GpuDevices(msgspec.Struct, frozen=True):
    ids: tuple[str, ...]  # indexes, UUIDs or MIG ids
    ids_by_variable: dict[str, tuple[str, ...]]  # each variable's names for those devices
    renumbered_variables: tuple[str, ...] = ()  # they count from 0 among the visible devices
    constant_variables: dict[str, str] = {}

    def build_variables(self, indexes: Sequence[int]) -> dict[str, str]:
        """Return the variables with which a run sees only the devices at `indexes` of `ids`."""
        renumbered_ids = ",".join(map(str, range(len(indexes))))
        variables = dict.fromkeys(self.renumbered_variables, renumbered_ids)
        for name, ids in self.ids_by_variable.items():
            variables[name] = ",".join(ids[index] for index in indexes)
        return variables | self.constant_variables


def _parse_ids(text: str) -> tuple[str, ...]:
    """As in CUDA, the list ends at an invalid entry."""
    entries = (entry.strip() for entry in text.split(","))
    return tuple(itertools.takewhile(lambda item: not _NO_DEVICE_PATTERN.fullmatch(item), entries))


def _list_indexes(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


@functools.cache
def _count_amd_gpus() -> int:
    paths = glob.glob(f"{_AMD_TOPOLOGY_DIRECTORY}/*/properties")
    try:
        return sum(bool(re.search(rb"simd_count [1-9]", files.read_bytes(path))) for path in paths)
    except PermissionError:  # a device cgroup hides some of them
        return 1


def _query_nvidia_ids(search_path: str | None) -> tuple[str, ...]:
    """Return each GPU's index or, if it is partitioned, the ids of its MIG instances."""
    if not (program := shutil.which("nvidia-smi", path=search_path)):
        return ()
    try:
        output = subprocess.check_output([program, "-L"], text=True, timeout=_QUERY_TIMEOUT_SECONDS)
    except (OSError, subprocess.SubprocessError) as error:
        log_debug("could not list the GPUs: %s", error)
        return ()
    sections = re.findall(r"^GPU (\d+):(.*(?:\n +.*)*)", output, re.MULTILINE)
    return (*(*(re.findall(r"UUID: (MIG-[^)]+)", text) or [index]) for index, text in sections),)


def _select_amd_devices(lists: dict[str, tuple[str, ...]]) -> GpuDevices:
    ids, names = lists[_ROCR_VARIABLE], tuple(filter(lists.__contains__, _RUNTIME_VARIABLES))
    # Slurm repeats one list in every variable, which is no further selection.
    if names and (selection := lists[names[0]]) != ids:
        if set(selection) <= set(_list_indexes(len(ids))):
            ids = tuple(ids[int(index)] for index in selection)
    return GpuDevices(ids, {_ROCR_VARIABLE: ids}, names)


def find_gpu_devices(environment: Mapping[str, str], allocated_count: int) -> GpuDevices:
    """Return the devices that `environment` selects. `allocated_count` is 0 outside a pack."""
    names = (*_RUNTIME_VARIABLES, _ROCR_VARIABLE, _INTEL_VARIABLE)
    lists = {name: _parse_ids(environment[name]) for name in names if name in environment}
    if lists.get(_ROCR_VARIABLE) and _count_amd_gpus():
        return _select_amd_devices(lists)
    if ids := next(filter(None, lists.values()), ()):
        return GpuDevices(
            ids, {name: item for name, item in lists.items() if len(item) == len(ids)}
        )
    if lists:
        return GpuDevices((), {})
    if allocated_count:  # a scheduler that sets no variable confines the job to its devices
        ids = _list_indexes(allocated_count)
        return GpuDevices(ids, {_ROCR_VARIABLE if _count_amd_gpus() else _CUDA_VARIABLE: ids})
    if ids := _query_nvidia_ids(environment.get("PATH")):
        order = environment.get("CUDA_DEVICE_ORDER", "PCI_BUS_ID")  # that of nvidia-smi
        return GpuDevices(ids, {_CUDA_VARIABLE: ids}, (), {"CUDA_DEVICE_ORDER": order})
    ids = _list_indexes(_count_amd_gpus())
    return GpuDevices(ids, {_ROCR_VARIABLE: ids})
