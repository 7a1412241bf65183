"""Collecting the tables that runs write."""

import gzip
import shutil
from pathlib import Path

import pytest

import hpcnb
from programs import run_experiment

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture
def runs():
    return hpcnb.wait(hpcnb.submit(hpcnb.sweep("r_$k", "true", [1, 2], k=[5])))


def write_result_files(file_name, *contents):
    for seed, content in enumerate(contents, 1):
        data = content if isinstance(content, bytes) else content.encode()
        Path(f"results/r_5_{seed}", file_name).write_bytes(data)


@pytest.mark.parametrize(
    ("file_name", "content"),
    [
        ("f.csv", "x,y\n1,0.1\n2,0.30000000000000004\n"),
        ("F.CSV", "\ufeffx, y\r\n\r\n1, 0.1\r\n,\r\n2, 0.30000000000000004"),
        ("f.csv", '"x","y"\n1,0.1,\n,\n2,0.30000000000000004,\n'),
        ("f.csv", "x,y,\n1,0.1,\n2,0.30000000000000004,\n"),
        ("f.tsv", "x\ty\n1\t0.1\n2\t0.30000000000000004\n"),
        ("f.jsonl", '{"x": 1, "y": 0.1}\n\n{"y": 0.30000000000000004, "x": 2}'),
        ("f.dat", "# Title\n#  1: x\n#  2: y\n\n1 0.1 \n2 0.30000000000000004 \n"),
        ("f.csv.gz", gzip.compress(b"x,y\n1,0.1\n2,0.30000000000000004\n", mtime=0)),
    ],
)
def test_every_format_yields_the_same_rows_joined_to_parameters(runs, file_name, content):
    write_result_files(file_name, content, content)
    table = hpcnb.collect(runs, file_name)
    assert list(table.columns) == ["run", "name", "seed", "k", "x", "y"]
    assert table[["seed", "k", "x", "y"]].to_numpy().tolist() == [
        [seed, 5, x, y] for seed in (1, 2) for x, y in ((1, 0.1), (2, 0.1 + 0.2))
    ]


def test_real_avida_data_files_are_parsed(runs, shared_data):
    for path in runs["path"]:
        shutil.copytree(shared_data / "avida", path, dirs_exist_ok=True)
    average = hpcnb.collect(runs, "average.dat")
    assert average.shape == (22, 4 + 16)
    last_row = average.iloc[-1]
    assert last_row[["Update", "Fitness", "Generation"]].tolist() == [100, 0.237699, 7.01887]
    assert hpcnb.collect(runs, "count.dat")["update"].max() == 100


def test_unfinished_runs_and_missing_files_are_reported_and_excluded():
    write_command = "printf 'x\\n1\\n' > f.csv"
    status = run_experiment(
        f"1 ok {write_command}\n1 bad {write_command}; false\n1 none true\n1 empty touch f.csv"
    )
    with pytest.warns(UserWarning, match="3 run.*failed: 1 .such as bad_1"):
        table = hpcnb.collect(status, "f.csv")
    assert list(table["run"]) == ["ok_1"]
    assert table.attrs["left_out"] == {
        "bad_1": "failed",
        "none_1": "no f.csv",
        "empty_1": "no rows in f.csv",
    }
    table_with_failures = hpcnb.collect(status.iloc[:2], "f.csv", states=("done", "failed"))
    assert list(table_with_failures["state"]) == ["done", "failed"]


def test_stale_results_are_not_joined_to_new_parameters(runs):
    write_result_files("f.csv", "x\n1", "x\n2")
    with pytest.warns(UserWarning, match="stale: 1"):
        table = hpcnb.collect(runs.assign(k=[5, 6], label="mine"), "f.csv")
    assert table[["k", "label", "x"]].to_numpy().tolist() == [[5, "mine", 1]]


def test_reader_options_file_patterns_and_conflicting_columns(runs):
    write_result_files("f.txt", "a;b\n1,5;2", "a;b\n2,5;3")
    assert list(hpcnb.collect(runs, "f.txt", sep=";", decimal=",")["a"]) == [1.5, 2.5]
    Path("results/r_5_1/out_1.csv").write_text('seed,k,note\n1,7,"two\nlines"')
    Path("results/r_5_2/out_2.csv").write_text("k,seed,more\n8,2,9")
    table = hpcnb.collect(runs, "out_$seed.csv")
    assert table[["seed", "k", "k_result"]].to_numpy().tolist() == [[1, 5, 7], [2, 5, 8]]
    assert table["note"][0] == "two\nlines" and table["more"][1] == 9
    assert list(hpcnb.collect(runs, "out_*.csv")["file"]) == ["out_1.csv", "out_2.csv"]


@pytest.mark.parametrize(
    ("file_name", "valid_content", "malformed_content", "expected_message"),
    [
        ("f.csv", "x,y\n1,2", "x,y\n1,2,3", "more fields than its header"),
        ("f.csv", "x,y\n1,2", "A title,\nx,y\n1,2", "skiprows"),
        ("f.csv", "x,y\n1,2", "x;y\n1;2", "pass sep=';'"),
        ("f.jsonl", '{"x": 1}', '\n{"x": ', "line 2 is not JSON"),
        ("f.dat", "# 1: x\n1", "1 2", "label"),
    ],
)
def test_malformed_table_error_names_the_file_and_cause(
    runs, file_name, valid_content, malformed_content, expected_message
):
    write_result_files(file_name, valid_content, malformed_content)
    with pytest.raises(hpcnb.Error, match=f"r_5_2/{file_name} can't be read.*{expected_message}"):
        hpcnb.collect(runs, file_name)
