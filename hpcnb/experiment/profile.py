"""The site profile: a TOML file with a user's default settings on one cluster."""

import os
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import platformdirs

from hpcnb.errors import Error
from hpcnb.experiment.setting_parsers import parse_setting, parse_settings

_PATH_VARIABLE = "HPCNB_PROFILE"


class Profile(NamedTuple):
    """The parsed contents of a site profile."""

    settings: dict[str, Any]
    backends: dict[str, dict[str, Any]]  # the settings that apply to one backend, by its name
    classes: dict[str, str]  # the node features of each `class_pref` value


def get_profile_path() -> Path:
    """Return $HPCNB_PROFILE, or the default path in the user's configuration directory."""
    if path := os.environ.get(_PATH_VARIABLE):
        return Path(path)
    return platformdirs.user_config_path("hpcnb") / "profile.toml"


def read_profile(backend_names: list[str]) -> Profile:
    """Read the user's profile, whose valid tables are `class_pref` and `backend_names`.

    An absent file is an empty profile, unless $HPCNB_PROFILE names it.
    """
    path = get_profile_path()
    if not path.exists() and not os.environ.get(_PATH_VARIABLE):
        return Profile({}, {}, {})
    try:
        return _parse_profile(path.read_text(encoding="utf-8-sig"), backend_names)
    except (Error, OSError, ValueError) as error:
        raise Error(f"{path}: {error}") from None


def _parse_profile(text: str, backend_names: list[str]) -> Profile:
    settings, tables = {}, {}
    for key, value in _lowercase_keys(tomllib.loads(text)).items():
        if isinstance(value, dict):
            tables[key] = _lowercase_keys(value)
        else:
            settings[key] = value
    class_features = tables.pop("class_pref", {})
    for name in tables:
        if name not in backend_names:
            valid_names = ", ".join(backend_names)
            raise Error(f"[{name}] is neither class_pref nor a backend ({valid_names})")
    if any("dest_dir" in table for table in (settings, *tables.values())):
        raise Error("dest_dir is specific to an experiment, and is not valid in a site profile")
    return Profile(
        parse_settings(settings),
        {name: parse_settings(table) for name, table in tables.items()},
        {name: parse_setting("feature", feature) for name, feature in class_features.items()},
    )


def _lowercase_keys(table: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in table.items()}
