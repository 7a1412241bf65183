"""Runs as plain, serializable data: what a request carries in place of a DataFrame."""

lazy from collections.abc import Sequence
lazy from typing import Any

import msgspec

from hpcnb.experiment.function_calls import CallEncoder, FunctionCall
lazy from hpcnb.experiment.frame import Row

FUNCTION_PREFIX = "<function "  # starts the `command` text of a run that is a function


class RunDefinition(msgspec.Struct, gc=False):
    run: str
    name: str
    seed: int
    command: str
    parameters: dict[str, Any]
    as_typed: str
    after: str
    settings_index: int  # in the batch's `column_settings`
    function: FunctionCall | None = None
    inferred_names: tuple[str, ...] = ()  # see `RowParameters`
    format1_labels: dict[str, str] | None = None


class DefinitionBatch(msgspec.Struct):
    runs: list[RunDefinition] = []
    column_settings: list[dict[str, Any]] = []
    pickles: list[bytes] = []
    shared_objects: dict[str, bytes] = {}  # the pickles that those refer to, by file name


def define_runs(
    rows: Sequence[Row], include_pickles: bool = True, include_format1_texts: bool = False
) -> DefinitionBatch:
    """Without pickles, the batch can be compared with submitted runs, but not submitted."""
    batch = DefinitionBatch()
    encoder = CallEncoder(batch.pickles if include_pickles else None, include_format1_texts)
    settings_indexes: dict[int, int] = {}  # rows with equal settings share one tuple
    previous_parameters = call = None
    for row in rows:
        if (settings_index := settings_indexes.get(id(row.settings))) is None:
            settings_index = settings_indexes[id(row.settings)] = len(batch.column_settings)
            batch.column_settings.append(dict(row.settings))
        if row.parameters is not previous_parameters:  # otherwise only the seed differs
            previous_parameters = row.parameters
            call = None if row.function is None else encoder.encode_call(row)
        batch.runs.append(
            RunDefinition(
                row.run, row.name, row.seed, row.command, row.parameters, row.as_typed, row.after,
                settings_index, call, row.inferred_names, row.format1_labels,
            )
        )  # fmt: skip
    batch.shared_objects = encoder.shared_objects
    return batch
