"""Applying the site profile, for experiments and for single jobs."""

import os
from collections.abc import Mapping
from typing import Any

from hpcnb import backends
from hpcnb.experiment.profile import Profile, read_profile


def load_profile() -> Profile:
    return read_profile(list(backends.list_installed_backends()))


def apply_profile(profile: Profile, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `overrides` on top of the profile's defaults, with `backend` resolved."""
    values = {**profile.settings, **overrides}
    name = values.get("backend") or backends.detect_backend(os.environ, values.get("scheduler_bin"))
    return {**profile.settings, **profile.backends.get(name, {}), **overrides, "backend": name}
