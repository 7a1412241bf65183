"""Backends translate between hpcnb and a scheduler. This module finds and loads them."""

import functools
import importlib
lazy from collections.abc import Mapping
lazy from importlib.metadata import entry_points

from hpcnb.backends.base import Backend
from hpcnb.errors import Error, format_suggestion

# A copy of hpcnb's entry points: reading package metadata takes longer than an engine's start-up.
_BUILT_IN_BACKENDS = {
    "slurm": "hpcnb.backends.slurm:Slurm",
    "pbs": "hpcnb.backends.pbs:Pbs",
    "condor": "hpcnb.backends.condor:Condor",
    "local": "hpcnb.backends.local:Local",
}
_OTHER_SUBMIT_COMMANDS = ("qsub", "bsub", "flux", "oarsub")


@functools.cache
def list_installed_backends() -> dict[str, str]:
    """Return the `module:class` reference of every backend by name, in detection order."""
    extensions = {entry.name: entry.value for entry in entry_points(group="hpcnb.backends")}
    return _BUILT_IN_BACKENDS | extensions


def get_backend_class(name: str) -> type[Backend]:
    """Import and return the class of the backend `name`. Raise `Error` if it is not installed."""
    reference = _BUILT_IN_BACKENDS.get(name) or list_installed_backends().get(name)
    if not reference:
        installed_names = sorted(list_installed_backends())
        suggestion = format_suggestion(name, installed_names)
        raise Error(
            f"unknown backend {name!r} (installed: {', '.join(installed_names)}){suggestion}"
        )
    module_name, _, class_name = reference.partition(":")
    backend_class: type[Backend] = getattr(importlib.import_module(module_name), class_name)
    return backend_class


def load_backend(
    name: str, environment: Mapping[str, str], scheduler_bin: str | None = None
) -> Backend:
    """Return the backend `name`, which runs its scheduler's commands in `environment`."""
    return get_backend_class(name)(environment, scheduler_bin)


def detect_backend(environment: Mapping[str, str], scheduler_bin: str | None) -> str:
    """Return the name of the backend for this host's scheduler, or "local" if it has none.

    A scheduler in `scheduler_bin` takes precedence over one on PATH. An unsupported scheduler
    raises `Error`, so that a sweep never runs on a login node by accident.
    """
    search_environments = [environment]
    if scheduler_bin:
        search_environments.insert(0, {**environment, "PATH": scheduler_bin})
    for search_environment in search_environments:
        for name in list_installed_backends():
            if load_backend(name, search_environment, scheduler_bin).is_present():
                return name
    for program in _OTHER_SUBMIT_COMMANDS:
        if Backend(environment, scheduler_bin).find(program):
            raise Error(
                f"this machine has {program}, so it may be a login node, but no installed backend "
                "supports that scheduler; pass backend='local' to run on this machine anyway"
            )
    return "local"
