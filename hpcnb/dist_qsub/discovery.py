"""Reconstructing an experiment from the run directories that dist_qsub created."""

import glob
import os
import re
from collections.abc import Container
from typing import Any

import pandas as pd

from hpcnb.errors import Error
from hpcnb.experiment.frame import get_run_ids
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS
from hpcnb.runs.layout import LOG_FILE, SCRIPT_FILE, has_checkpoint
from hpcnb.system.files import read_tail

_RUN_NAME = re.compile(r"(.+)_(0|[1-9][0-9]{0,17})")
_LOG_REDIRECTION = re.compile(r" *2>&1 \| cat >> run\.log")
_INTEGER = re.compile(r"((?<![0-9.])[0-9]+(?![0-9]|\.[0-9]))")
_SEED_OPTION = re.compile(r"(\s-s|--seed|RANDOM_SEED)[ =]$")


def has_any_checkpoint(run_directory: str) -> bool:
    has_blcr_image = bool(glob.glob("checkpoint*.blcr", root_dir=run_directory))
    return has_blcr_image or has_checkpoint(run_directory)


def _read_command(run_directory: str) -> str | None:
    lines = read_tail(f"{run_directory}/{SCRIPT_FILE}", None).splitlines()
    script = "\n".join(line for line in lines if not line.startswith("#!"))
    return _LOG_REDIRECTION.sub("", script).strip() or None


def read_run_directories(dest_dir: str, ledger_runs: Container[str] = ()) -> pd.DataFrame:
    """Return the runs that have directories, with the commands of those not in `ledger_runs`."""
    rows: list[dict[str, Any]] = []
    for run in os.listdir(dest_dir):
        if not (match := _RUN_NAME.fullmatch(run)):
            continue
        directory, row = os.path.join(dest_dir, run), {"name": match[1], "seed": int(match[2])}
        if run in ledger_runs:
            rows.append(row)
        elif any(os.path.isfile(f"{directory}/{name}") for name in (LOG_FILE, SCRIPT_FILE)):
            rows.append(row | {"command": _read_command(directory)})
    frame = pd.DataFrame(rows, columns=["name", "seed", "command"], dtype=object)
    return frame.astype({"seed": "int64"}).sort_values(["name", "seed"]).assign(dest_dir=dest_dir)


def infer_commands(frame: pd.DataFrame, replicate_count: int | None = None) -> pd.DataFrame:
    """Restore `$seed` where a name's commands agree on it, and add the seeds that never started."""
    rows: list[dict[str, Any]] = []
    for name, runs in frame.groupby("name", sort=False):
        commands = dict(zip(runs["seed"].tolist(), runs["command"].tolist(), strict=True))
        template = _infer_template(
            {seed: command for seed, command in commands.items() if isinstance(command, str)}
        )
        inferred_seeds = _infer_seeds(list(commands), replicate_count) if replicate_count else ()
        dest_dir = runs["dest_dir"].iloc[0]
        for seed in sorted({*commands, *inferred_seeds}):
            if not isinstance(command := template or commands.get(seed), str):
                message = "its command cannot be inferred from the directories; give the run list"
                raise Error(f"{name}_{seed}: {message}")
            rows.append({"name": name, "seed": seed, "command": command, "dest_dir": dest_dir})
    return pd.DataFrame(rows, columns=frame.columns)


def _infer_template(command_by_seed: dict[int, str]) -> str | None:
    """Return one command for all seeds, if it reproduces each of theirs exactly."""
    tokens_by_seed = {seed: _INTEGER.split(command) for seed, command in command_by_seed.items()}
    if len(set(map(len, tokens_by_seed.values()))) != 1:
        return None
    template, seed_texts = "", tuple(map(str, tokens_by_seed))
    for tokens in zip(*tokens_by_seed.values(), strict=True):
        # With a single run, any number could equal its seed by chance.
        is_seed = tokens == seed_texts and (len(tokens) > 1 or _SEED_OPTION.search(template))
        if is_seed and template.count("'") % 2 == 0:
            template += "${seed}"
        elif len(set(tokens)) == 1:
            template += tokens[0]
        else:
            return None
    is_certain = len(seed_texts) > 1 or "seed" in template
    return re.sub(r"\$\{seed\}(?!\w)", "$seed", template) if is_certain else None


def _infer_seeds(seeds: list[int], count: int) -> range:
    """Return the `count` consecutive seeds that most likely contain `seeds`, such as 101..110."""
    lowest = min(seeds)
    for start in ((lowest - 1) // count * count + 1, lowest // count * count):
        if start >= 0 and max(seeds) < start + count:
            return range(start, start + count)
    return range(lowest, lowest + count)


def find_config_dir(dest_dir: str) -> str | None:
    candidates = (
        f"{parent}/{name}"
        for parent in (os.path.dirname(dest_dir), dest_dir)
        for name in ("config", "configs")
    )
    return next(filter(os.path.isdir, candidates), None)


def find_foreign_runs(
    dest_dir: str,
    ledger_runs: set[str],
    runlist: pd.DataFrame | None,
    replicate_count: int | None,
    include_unstarted_names: bool,
) -> pd.DataFrame:
    """Return the runs that are not in the ledger, defined by `runlist` or else by inference."""
    on_disk = read_run_directories(dest_dir, ledger_runs)
    on_disk = on_disk.set_axis(get_run_ids(on_disk))
    listed = on_disk.iloc[:0] if runlist is None else runlist
    is_name_started = listed["name"].isin(on_disk["name"]).to_numpy()
    is_selected = listed.index.isin(on_disk.index)
    if replicate_count:
        is_selected |= is_name_started
    if include_unstarted_names:
        is_selected |= ~is_name_started
    unlisted = on_disk[~on_disk.index.isin([*listed.index, *ledger_runs])]
    is_name_listed = unlisted["name"].isin(listed["name"])
    inferred_frames = [
        infer_commands(unlisted[is_name_listed]),
        infer_commands(unlisted[~is_name_listed], replicate_count),
    ]
    settings = {
        key: listed[key].iloc[0] for key in listed.columns if key in SETTING_COLUMNS and len(listed)
    }
    frames = [listed[is_selected]]
    frames += (frame.assign(**settings) for frame in inferred_frames if len(frame))
    runs = pd.concat([frame for frame in frames if len(frame)] or frames[:1])
    runs = runs.set_axis(get_run_ids(runs)).drop(columns="cpr", errors="ignore")
    if not (config_dir := settings.get("config_dir")):
        config_dir = find_config_dir(dest_dir)
    elif not os.path.isdir(os.path.expanduser(config_dir)):  # called from inside dest_dir
        config_dir = os.path.join(os.path.dirname(dest_dir), config_dir)
    return runs[~runs.index.isin(ledger_runs)].assign(dest_dir=dest_dir, config_dir=config_dir)


def find_obsolete_files(dest_dir: str) -> list[str]:
    """Return its scheduler logs and finished arrays. An unfinished `.qsub` file is its backlog."""
    names = glob.glob("*_message.log", root_dir=dest_dir)
    names += glob.glob("*_message.log-[0-9]*", root_dir=dest_dir)
    for marker in glob.glob("qsub_files/*.qsub_done", root_dir=dest_dir):
        names += glob.glob(glob.escape(marker.removesuffix("_done")) + "*", root_dir=dest_dir)
    return [path for name in names if os.path.isfile(path := os.path.join(dest_dir, name))]
