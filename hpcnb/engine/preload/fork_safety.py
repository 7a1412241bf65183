"""Whether loading something has left this process in a state that forked runs must not share."""

import contextlib
import gc
import os
import pickle
import random
import sys
import tempfile
import warnings
from collections.abc import Callable

from hpcnb.engine.file_reads import READ_LOGGER
from hpcnb.engine.preload.import_observer import is_library_path, list_module_paths
from hpcnb.engine.random_state import seed_global_generators, use_seeded_generators
from hpcnb.experiment.random_generators import (
    find_global_generator,
    get_generator_states,
    list_generator_classes,
)
from hpcnb.system.process_procfs import read_kernel_file

_PROBE_SEED = 1_928_374_655
_FORK_SAFE_THREADS = (b"jemalloc_bg_thd\n",)  # jemalloc restarts its own in a child
_STATELESS_FILES = ("/dev/null", "/dev/random", "/dev/urandom")


def _list_open_files() -> set[tuple[str, str]]:
    open_files = set()
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # the listing's own descriptor
            open_files.add((name, os.readlink(f"/proc/self/fd/{name}")))
    return open_files


def _find_thread() -> str:
    """A library that supports `fork`, such as OpenBLAS, stops its threads before one."""
    with warnings.catch_warnings(action="ignore"):
        if not (pid := os.fork()):
            os._exit(0)
    os.waitpid(pid, 0)
    for thread_id in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        name = read_kernel_file(f"/proc/self/task/{thread_id}/comm")
        if name and name not in _FORK_SAFE_THREADS:
            return name.decode(errors="replace").strip()
    return ""


def _find_private_generator() -> str:
    """Its seed may come from the system, so every fork would draw the same "random" numbers."""
    gc.collect()  # an unreachable one is harmless
    classes = list_generator_classes()
    generators = [item for item in gc.get_objects() if issubclass(type(item), classes)]
    # tempfile replaces its generator in a new process.
    harmless_ids = {id(vars(tempfile._get_candidate_names()).get("_rng"))}  # type: ignore[attr-defined]
    for generator in filter(find_global_generator, generators):
        harmless_ids |= {id(generator), id(getattr(generator, "_bit_generator", None))}
    for generator in generators:
        if id(generator) not in harmless_ids and not isinstance(generator, random.SystemRandom):
            return type(generator).__name__
    return ""


def _pickle_generator_states() -> bytes:
    states = get_generator_states()
    if "torch" in states:
        states["torch"] = states["torch"][0].tolist()  # a tensor's pickle contains its address
    return pickle.dumps(states)


def load_and_check(load_objects: Callable[[], object]) -> str:
    """Call `load_objects`, and return why this process is then unsafe to fork, or ""."""
    open_files, module_paths = _list_open_files(), list_module_paths()
    with use_seeded_generators(_PROBE_SEED):
        try:
            load_objects()
        except BaseException as error:
            return f"it raised {error!r}"
        generator_states = _pickle_generator_states()
        seed_global_generators(_PROBE_SEED)
        if generator_states != _pickle_generator_states():
            return "it used a global random generator"
    sys.stdout.flush()
    for name, path in list_module_paths().items():
        if name not in module_paths and not is_library_path(path):
            return f"it imported {name}, which runs must import from its snapshot"
    for _, path in _list_open_files() - open_files:
        if path not in _STATELESS_FILES:
            return f"it keeps {path} open"  # as a GPU context does
    for path in READ_LOGGER.read_paths:
        return f"it read {path}, whose version each run must record"
    if thread_name := _find_thread():
        return f"it started the thread {thread_name}"
    if class_name := _find_private_generator():
        return f"it created a {class_name}, whose numbers all runs would share"
    return ""
