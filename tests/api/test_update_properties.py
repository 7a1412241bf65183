"""After any sequence of edits, `update_runs` gives a fresh directory's results at least cost."""

import random
import shutil
from pathlib import Path

import pandas as pd
import pytest

import hpcnb
from programs import update_and_wait, write_file

NAMES = ["n0", "n1", "n2", "n3"]
EDIT_COUNT = 14
# Its output is a function of all of its sources, and of nothing else.
SCRIPT = """echo $HPCNB_RUN >> "$HPCNB_DEST_DIR.executed"
{ echo code CODE $HPCNB_RUN $scale; cat data/* "$1"
  while read -r parent; do cat "$parent/out"; done < "$HPCNB_PARENTS_FILE"; } | cksum > out
"""


class Project:
    """The user's side: each name has a script, a data file, a parameter, seeds and parents."""

    def __init__(self, generator):
        self.generator = generator
        self.code = dict.fromkeys(NAMES, 0)
        self.outside_data = dict.fromkeys(NAMES, 0)
        self.input_data = {"table": 0}
        self.scales = dict.fromkeys(NAMES, 1)
        self.seeds = {name: {1} for name in NAMES}
        self.parents = {"n0": set(), "n1": {"n0"}, "n2": {"n0"}, "n3": {"n1", "n2"}}

    def apply_edit(self):
        """Values come from a small range, so that edits are often undone."""
        name, value = self.generator.choice(NAMES), self.generator.randrange(3)
        match self.generator.choice(["code", "outside", "input", "scale", "seed", "seed", "edge"]):
            case "code":
                self.code[name] = value
            case "outside":
                self.outside_data[name] = value
            case "input" if value:
                self.input_data["extra"] = value
            case "input":
                self.input_data.pop("extra", None)
            case "scale":
                self.scales[name] = value
            case "seed":
                self.seeds[name] = (self.seeds[name] ^ {value}) or {value}
            case "edge" if name != "n0":
                self.parents[name] ^= {self.generator.choice(NAMES[: NAMES.index(name)])}

    def write_files(self):
        shutil.rmtree("config", ignore_errors=True)
        for name in NAMES:
            write_file(f"config/{name}.sh", SCRIPT.replace("CODE", str(self.code[name])))
            write_file(f"{name}.txt", str(self.outside_data[name]))
        for file_name, value in self.input_data.items():
            write_file(f"config/data/{file_name}", str(value))

    def build_frame(self):
        frames = [
            hpcnb.sweep(
                name, f"bash {name}.sh ../../{name}.txt", sorted(self.seeds[name]), inputs="data",
                source_files=f"{name}.sh,{'data' if name == 'n1' else 'data/table'}",
                after=sorted(self.parents[name]),
            ).assign(scale=self.scales[name])
            for name in NAMES
        ]  # fmt: skip
        return pd.concat(frames)

    def describe_sources(self):
        """Return a value for each run that is equal exactly if all of its sources are."""
        sources = {}
        for name in NAMES:
            parents = [
                (run, sources[run])
                for parent in sorted(self.parents[name])
                for run in (f"{parent}_{seed}" for seed in sorted(self.seeds[parent]))
            ]
            inputs = sorted(self.input_data.items()) if name == "n1" else None
            own = self.code[name], self.outside_data[name], self.scales[name], inputs
            sources |= {f"{name}_{seed}": repr((own, parents)) for seed in self.seeds[name]}
        return sources


def read_outputs(status):
    assert set(status["state"]) == {"done"}, status[["state", "reason"]]
    return {run: Path(path, "out").read_text() for run, path in status["path"].items()}


@pytest.mark.parametrize("seed", range(4))
def test_results_equal_a_fresh_directory_and_nothing_is_computed_twice(working_directory, seed):
    generator = random.Random(seed)
    project, computed_sources, previous_sources = Project(generator), set(), {}
    for step in range(EDIT_COUNT):
        project.write_files()
        runs, sources = project.build_frame(), project.describe_sources()
        if step:
            states = hpcnb.status(runs)["state"]
            unchanged_runs = {run for run in sources if sources[run] == previous_sources.get(run)}
            assert set(states.index[states == "done"]) >= unchanged_runs
            if generator.random() < 0.5:
                extra_runs = hpcnb.status("results").drop(runs.index, errors="ignore")
                hpcnb.remove_runs(extra_runs, quiet=True)
        write_file("results.executed", "")
        plan = hpcnb.update_runs(runs, dry_run=True, quiet=True)
        outputs = read_outputs(update_and_wait(runs))
        assert outputs == read_outputs(update_and_wait(runs, dest_dir=f"fresh_{step}"))
        executed_runs = sorted(Path("results.executed").read_text().split())
        assert executed_runs == sorted(run for run, _ in sources.items() - computed_sources)
        assert executed_runs == sorted(plan.index[plan["action"].isin(["submit", "rerun"])])
        computed_sources |= sources.items()
        previous_sources = sources
        for _ in range(generator.randint(1, 2)):
            project.apply_edit()
