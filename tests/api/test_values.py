"""A run receives the values that the user wrote."""

import dataclasses
import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import hpcnb
from hpcnb import parse_runlist, sweep
from hpcnb.experiment.frame import read_rows
from hpcnb.experiment.literals import format_run_variables
from programs import read_run_log, run_cells

pytestmark = pytest.mark.usefixtures("working_directory")


def submit_and_wait(*frames, **settings):
    return hpcnb.wait(hpcnb.submit(pd.concat(frames), quiet=True, **settings), timeout=60)


def read_logs(*frames, **settings):
    return [read_run_log(run).strip() for run in submit_and_wait(*frames, **settings).index]


def read_texts(frame, name="x"):
    return [format_run_variables(row).get(name) for row in read_rows(frame)]


def format_argument(x="absent"):
    return repr(x)


def test_numbers_keep_their_types_through_concat():
    values = [[1, 3], [0.5, 1.0], [2, 2.5], [2**60 + 1], [True], [-0.0], [1e22]]
    expected = [repr(value) for group in values for value in group]
    commands = [sweep(f"c{i}", "echo $x", 1, x=group) for i, group in enumerate(values)]
    functions = [sweep(f"f{i}", format_argument, 1, x=group) for i, group in enumerate(values)]
    assert read_logs(*commands) == expected
    status = submit_and_wait(*functions, sweep("g", format_argument, 1))
    assert hpcnb.collect(status)["value"].tolist() == [*expected, "'absent'"]
    assert hpcnb.status("results")["x"].tolist()[:6] == [1, 3, 0.5, 1.0, 2, 2.5]
    again = hpcnb.wait(hpcnb.force_rerun("results", quiet=True))
    assert [read_run_log(run).strip() for run in again.index[: len(expected)]] == expected
    assert hpcnb.collect(again.loc[status.index])["value"].tolist()[:-1] == expected


def test_any_subset_of_concatenated_sweeps_has_the_written_texts(tmp_path):
    rng = random.Random(1)
    candidates = [0, 1, -7, 10**15, 2**62, 0.0, 1.0, 0.1, 1e-9, 1e16, "1", "007", True, None]
    candidates += [np.float32(0.1), np.float32(2), np.float16(0.3), np.int8(3), np.float64(4)]
    for _ in range(150):
        values = rng.choices(candidates, k=rng.randint(1, 5))
        frames = [sweep(f"r{i}", "echo $x", 1, x=[value]) for i, value in enumerate(values)]
        frame = pd.concat([*frames, sweep("other", "true", 1)])
        indexes = rng.sample(range(len(values)), rng.randint(1, len(values)))
        expected = [None if values[i] is None else str(values[i]) for i in indexes]
        assert read_texts(frame.iloc[indexes]) == expected
        hpcnb.write_runlist(frame.iloc[indexes], tmp_path / "list")
        assert read_texts(hpcnb.read_runlist(tmp_path / "list")) == expected


def test_run_list_numbers_keep_their_spelling():
    frame = parse_runlist("vary x 1 1e-3 2.0\n1 a echo $x\n1 b echo $x\n1 c y\nwith c x=5.0")
    assert read_texts(frame) == ["1", "1e-3", "2.0"] * 2 + ["5.0"]
    cell = "vary x {{ [1.0, 2] }}\n1 a_$x echo $x {{ 3.0 }}\n1 b y\nwith b x={{ 4.0 }}"
    frame = hpcnb.api.parse_runlist_cell(cell, eval)
    assert read_texts(frame) == ["1.0", "2", "4.0"]
    assert frame.loc["a_1_1", "command"] == "echo $x 3.0"


def test_column_without_literals_is_read_as_pandas_shows_it():
    frame = pd.DataFrame({"name": ["a", "b"], "seed": 1, "command": "true", "x": [0.5, 1.0]})
    assert read_texts(frame) == ["0.5", "1.0"]
    assert read_texts(sweep("a", "true", 1, x=[1]).assign(x=2.0)) == ["2.0"]
    with_missing_value = pd.concat([frame.assign(x=[10, 20]), sweep("c", "true", 1)])
    assert read_texts(with_missing_value) == ["10", "20", None]


def test_rerun_of_a_subset_keeps_an_integer_that_pandas_converted():
    frame = pd.concat([sweep("a", "echo $x", 1).assign(x=10), sweep("b", "true", 1)])
    submit_and_wait(frame)
    assert hpcnb.status(frame.iloc[:1])["state"].item() == "done"
    assert hpcnb.wait(hpcnb.force_rerun(frame.iloc[:1]))["attempt"].item() == 2
    assert read_run_log("a_1") == "10\n"


@pytest.mark.parametrize(("old", "new"), [(1, 1.0), (1.0, 1)])
def test_change_of_type_makes_a_run_stale(old, new):
    submit_and_wait(sweep("a", "echo $x", 1, x=[old]))
    changed = sweep("a", "echo $x", 1, x=[new])
    assert hpcnb.status(changed)["reason"].item().endswith(f"x was {old}, and is {new}")
    hpcnb.wait(hpcnb.update_runs(changed))
    assert read_run_log("a_x-1_1") == f"{new}\n"


def test_structured_values_reach_a_command_as_json():
    expected_by_name = {
        "dict": ({"depth": 2, "bias": True, "é": None}, {"depth": 2, "bias": True, "é": None}),
        "tuple": ((64, "it's"), [64, "it's"]),
        "array": (np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        "long": (np.arange(2000), list(range(2000))),
        "float32": (np.array([0.1], "float32"), [0.1]),
        "nested": ({"a": [np.int64(1), Path("p")], "s": {2, 1}}, {"a": [1, "p"], "s": [1, 2]}),
    }
    command = 'echo "[$x, $HPCNB_PARAMS]"'
    frames = [sweep(name, command, 1, x=[pair[0]]) for name, pair in expected_by_name.items()]
    expected = [[value, {"x": value}] for _, value in expected_by_name.values()]
    assert list(map(json.loads, read_logs(*frames))) == expected
    status = hpcnb.wait(hpcnb.force_rerun("results"))
    assert [json.loads(read_run_log(run)) for run in status.index] == expected
    assert set(hpcnb.status(pd.concat(frames))["state"]) == {"done"}


def test_file_in_a_list_is_a_source():
    Path("data.txt").write_text("1")
    frame = sweep("a", "echo $files", 1, files=[[str(Path("data.txt").resolve())]])
    submit_and_wait(frame)
    Path("data.txt").write_text("22")
    assert hpcnb.status(frame)["state"].item() == "stale"


@pytest.mark.parametrize("value", [pd.DataFrame({"a": [1]}), [print, object()], {(1, 2): 3}])
def test_value_with_no_text_is_rejected_for_a_command(value):
    with pytest.raises(hpcnb.Error, match="the value of x"):
        hpcnb.submit(sweep("a", 'echo "$x"', 1, x=[value]))


@dataclasses.dataclass
class Options:
    rate: float = 0


def test_mutation_after_sweep_does_not_change_the_runs():
    options, array, instance, frames = {"rates": [0]}, np.zeros(1), Options(), []
    for rate in (0.1, 0.5):
        options["rates"][0] = array[0] = instance.rate = rate
        frames.append(sweep("a", "true", 1, x=[options], y=[array], z=[instance]))
    assert frames[0].iloc[0][["x", "y", "z"]].tolist() == [{"rates": [0.1]}, [0.1], Options(0.1)]
    assert pd.concat(frames).index.is_unique


def test_equal_sets_and_dicts_are_one_condition_in_every_kernel(monkeypatch):
    for hash_seed in "123":
        monkeypatch.setenv("PYTHONHASHSEED", hash_seed)
        run_cells("""
            names = {"age", "height", "mass", "sex"}
            values = [names, [frozenset(names)], {name: len(name) for name in names}]
            functions = hpcnb.sweep("f", lambda x: len(x), 1, x=values)
            commands = hpcnb.sweep("c", "echo $x", 1, x=values)
            assert set(submit_and_wait(pd.concat([functions, commands]))["state"]) == {"done"}
        """)
    assert hpcnb.status("results")["attempt"].tolist() == [1] * 6
    with pytest.raises(hpcnb.Error, match="a value of x is repeated"):
        sweep("a", "true", 1, x=[{"a": 1, "b": 2}, {"b": 2, "a": 1}])


@pytest.mark.parametrize(
    ("exact", "inexact"),
    [(0.3, 0.1 * 3), (0, 0.1 * 3 - 0.3), (1, sum([0.1] * 9) + 0.1 - 1e-16), (0.1, np.float32(0.1))],
)
@pytest.mark.parametrize("name", ["a", "a_$x", "a" * 190])
def test_rounding_error_does_not_repeat_a_condition(exact, inexact, name):
    with pytest.raises(hpcnb.Error, match=r"would repeat .* round the values"):
        hpcnb.submit(sweep(name, "echo $x", 1, x=[exact, inexact]))
    submit_and_wait(sweep(name, "echo $x", 1, x=[exact]))
    with pytest.raises(hpcnb.Error, match=f"x is {float(inexact)!r}"):
        hpcnb.submit(sweep(name, "echo $x", 2, x=[inexact]))


def test_close_values_and_other_names_are_distinct_conditions():
    frames = [
        sweep("a", "true", 1, x=[0.3, 0.3 + 1e-12, 1e-20, 0]),
        sweep("b", "true", 1, x=0.1 * 3),
    ]
    assert set(submit_and_wait(*frames)["state"]) == {"done"}
    with pytest.raises(hpcnb.Error, match="rename_runs"):
        hpcnb.submit(rounded := sweep("b", "true", 1, x=0.3))
    assert hpcnb.rename_runs(frames[1], rounded)["state"].item() == "done"


def test_many_axes_give_valid_and_distinct_names():
    axes = {f"parameter_number_{index}": [0.123456] for index in range(14)}
    logs = read_logs(sweep("é", 'echo "$HPCNB_PARAMS"', 1, **axes, size=[1, 2]))
    assert [json.loads(log)["size"] for log in logs] == [1, 2]


def test_large_value_works_or_is_rejected_by_name():
    text = "f," * 100_000
    with pytest.raises(hpcnb.Error, match="the value of files has 200,000 bytes"):
        hpcnb.submit(sweep("a", "true", 1, files=[text]))
    command = "printenv x y | wc -c"
    assert read_logs(sweep("b", command, 1, x=text[:100_000], y=text[:100_000])) == ["200002"]
    status = submit_and_wait(sweep("f", lambda files: len(files), 1, files=[text]))
    assert hpcnb.collect(status)["value"].item() == 200_000


def test_missing_value_is_unset_despite_the_submitting_shell(monkeypatch):
    monkeypatch.setenv("depth", "7")
    command = "printenv depth || echo unset"
    frames = [sweep("a", command, 1, depth=[None, 3]), sweep("b", command, 1)]
    assert read_logs(*frames) == ["unset", "3", "unset"]
    hpcnb.wait(hpcnb.force_rerun(hpcnb.status("results").iloc[[0, 2]].drop(columns="depth")))
    assert read_run_log("a_depth-None_1") == read_run_log("b_1") == "unset\n"


def test_command_reads_settings_from_any_source(profile):
    profile('backend = "local"\nmem_request = "2G"')
    command = "echo $ppn $mem_request $nodes"
    assert read_logs(sweep("a", command, 1), sweep("b", command, 1, ppn=1), ppn=2) == ["2 2 1"] * 2
    assert read_logs(sweep("c", command, 1)) == ["1 2 1"]
    frame = pd.concat([sweep("a", command, 1), sweep("b", command, 1, ppn=1)])
    for where in (frame, hpcnb.status(frame)):
        assert set(hpcnb.submit(where)["state"]) == {"done"}
    with pytest.raises(hpcnb.Error, match="ppn was 2, and is 3"):
        hpcnb.submit(frame, ppn=3)


def test_thread_counts_default_to_the_requested_cores(monkeypatch):
    for name in ("OMP", "OPENBLAS", "MKL"):
        monkeypatch.delenv(f"{name}_NUM_THREADS", raising=False)
    command = "sh -c 'echo $OMP_NUM_THREADS $OPENBLAS_NUM_THREADS $MKL_NUM_THREADS'"
    frames = [sweep("a", command, 1, ppn=[1, 2]), sweep("b", f"OMP_NUM_THREADS=5 {command}", 1)]
    assert read_logs(*frames) == ["1 1 1", "2 2 2", "5"]
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("MKL_NUM_THREADS", "4")
    assert read_logs(sweep("c", command, 1)) == ["3 3 4"]


def test_sweep_expands_axes_in_after():
    parents = sweep("sim_$size", "test $size = 1", 1, size=[1, 2])
    children = sweep("fit_$size", lambda: 0, 1, size=[1, 2], after="sim_$size[seed]")
    assert submit_and_wait(parents, children)["state"].tolist()[2:] == ["done", "blocked"]
    with pytest.raises(hpcnb.Error, match=r"references \$szie.*did you mean 'size'"):
        sweep("fit", "true", 1, size=[1], after="sim_$szie")


def test_variables_in_path_settings_are_expanded_or_rejected(tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path / "scratch"))
    Path("scratch/settings").mkdir(parents=True)
    Path("scratch/settings/a.txt").write_text("1")
    Path("scratch/data.txt").write_text("1")
    frame = parse_runlist(
        "set dest_dir $SCRATCH/study\nset config_dir ${SCRATCH}/settings\n"
        "set source_files a.txt,$SCRATCH/data.txt\n1 a cat a.txt"
    )
    assert submit_and_wait(frame)["path"].item() == str(tmp_path / "scratch/study/a_1")
    assert hpcnb.status("$SCRATCH/study")["state"].item() == "done"
    Path("scratch/data.txt").write_text("22")
    assert hpcnb.status(frame)["state"].item() == "stale"
    monkeypatch.delenv("SCRATCH")
    for key in ("dest_dir", "config_dir", "source_files", "scheduler_bin"):
        with pytest.raises(hpcnb.Error, match=r"\$SCRATCH"):
            hpcnb.submit(sweep("b", "true", 1), **{key: "$SCRATCH/x"})
