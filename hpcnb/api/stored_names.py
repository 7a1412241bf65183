"""Finding the conditions that ledger format 1 named after a dict or a set, without sorting it."""

import pandas as pd

from hpcnb.api import transport
from hpcnb.experiment.labels import CONTAINER_TYPES, format_label, format_unsorted_label
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS
from hpcnb.experiment.values import DEFINITION_COLUMNS, format_path_component
from hpcnb.service import requests


def _find_format1_names(frame: pd.DataFrame) -> dict[str, str]:
    format1_names: dict[str, str] = {}
    for key, dtype in frame.dtypes.items():
        if dtype != object or key in DEFINITION_COLUMNS or key in SETTING_COLUMNS:  # noqa: E721
            continue
        components: dict[int, list[str]] = {}  # many conditions may share a large value
        for name, value in dict(
            zip(frame["name"].tolist(), frame[key].tolist(), strict=True)
        ).items():
            if type(value) in CONTAINER_TYPES and type(name) is str:
                if id(value) not in components:
                    labels = dict.fromkeys((format_label(value), format_unsorted_label(value)))
                    components[id(value)] = list(map(format_path_component, labels))
                if len(components[id(value)]) > 1:
                    new, old = components[id(value)]
                    format1_names[name] = format1_names.get(name, name).replace(new, old)
    return format1_names


def restore_stored_names(frame: pd.DataFrame, dest_dir: str) -> pd.DataFrame:
    """Return the frame with the names under which `dest_dir` has its conditions."""
    if not (format1_names := _find_format1_names(frame)):
        return frame
    stored_names = set(transport.send_request(requests.ReadDefinitions(dest_dir)).frame["name"])
    replacements = {name: old for name, old in format1_names.items() if old in stored_names}
    if not replacements:
        return frame
    frame = frame.assign(name=frame["name"].replace(replacements))
    if "after" in frame.columns and frame["after"].dtype == "str":
        for name, old_name in replacements.items():
            frame["after"] = frame["after"].str.replace(name, old_name)
    return frame
