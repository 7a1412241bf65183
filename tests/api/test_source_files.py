"""Which files are a run's sources, and what a queued run receives of them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import hpcnb
from hpcnb.api.collection import MixedVersions
from programs import (
    WAIT_FOR_GO_FILE,
    get_states,
    read_reasons,
    read_run_log,
    read_states,
    run_cells,
    submit_and_wait,
    update_and_wait,
    write_file,
)
from support import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize(
    ("command", "axes"),
    [
        ("bash ../../tools/sim.sh", {}),
        ("bash $HPCNB_DEST_DIR/../tools/sim.sh", {}),
        ('bash "$PROJECT/tools/sim.sh"', {}),
        ("bash ~/tools/sim.sh", {}),
        ("cd ../../tools && bash sim.sh", {}),
        ("tools=$PROJECT/tools; bash $tools/sim.sh", {}),
        ("echo $(cat $PROJECT/tools/sim.sh)", {}),
        ("bash -c 'cat $PROJECT/tools/sim.sh | wc'", {}),
        ("echo --config=$PROJECT/tools/sim.sh", {}),
        ("wc <$PROJECT/tools/sim.sh", {}),
        ("cat $PROJECT/tools/*.sh", {}),
        ("cp ../../tools/sim.sh .", {}),
        ("bash ../../tools/$script.sh", {"script": "sim"}),
        ("printenv script", {"script": "../../tools/sim.sh"}),
        ("true", {"source_files": "tools/sim.sh"}),
        ("true", {"source_files": "tools"}),
        ("sim.sh", {}),
    ],
)
def test_named_file_outside_dest_dir_is_tracked(working_directory, monkeypatch, command, axes):
    for name in ("PROJECT", "HOME"):
        monkeypatch.setenv(name, str(working_directory))
    monkeypatch.setenv("PATH", str(working_directory / "tools"), prepend=os.pathsep)
    write_file("tools/sim.sh", "echo 1")
    Path("tools/sim.sh").chmod(0o755)
    runs = hpcnb.sweep("a", command, 1, **axes)
    assert set(submit_and_wait(runs)["state"]) == {"done"}
    Path("tools/sim.sh").touch()
    assert read_reasons(runs) == {}
    write_file("tools/sim.sh", "echo 2")
    assert list(read_reasons(runs).values()) == ["tools/sim.sh changed"]
    write_file("tools/sim.sh", "echo 1")
    assert read_reasons(runs) == {}


def test_edit_that_keeps_size_and_mtime_is_detected():
    write_file("config/k", "1")
    runs = hpcnb.sweep("a", "cat k", 1)
    submit_and_wait(runs)
    metadata = os.stat("config/k")
    write_file("config/k", "2")
    os.utime("config/k", ns=(metadata.st_atime_ns, metadata.st_mtime_ns))
    assert read_reasons(runs) == {"a_1": "k changed"}


@pytest.mark.parametrize(
    "command",
    [
        "date +%N >> ../../log",
        "date +%N | tee -a ../../log",
        "date +%N | sort -o ../../log",
        "date +%N > own; cp own ../../log",
        "date +%N | dd of=../../new_$seed",
        "log=../../log; date +%N >> $log",
    ],
)
def test_file_that_a_run_writes_is_no_source(command):
    write_file("log", "")
    runs = hpcnb.sweep("a", command, [1, 2], slots=1)
    assert set(submit_and_wait(runs)["state"]) == {"done"}
    assert set(hpcnb.wait(hpcnb.force_rerun(runs))["state"]) == {"done"}


def test_run_records_the_version_that_it_read():
    write_file("sim.sh", "echo submitted")
    runs = hpcnb.parse_runlist(f"0 gate {WAIT_FOR_GO_FILE}\n1 a bash ../../sim.sh\nafter a gate")
    hpcnb.submit(runs)
    write_file("sim.sh", "echo read")
    hpcnb.submit(runs)  # the edit is going to reach the run, so it is no change
    Path("go").touch()
    assert set(hpcnb.wait(runs)["state"]) == {"done"} and read_run_log("a_1") == "read\n"
    write_file("sim.sh", "echo submitted")
    assert read_reasons(runs) == {"a_1": "sim.sh changed"}


def test_named_file_that_is_edited_during_the_run_makes_it_stale():
    write_file("data", "old")
    runs = hpcnb.submit(hpcnb.sweep("a", f"cat ../../data; {WAIT_FOR_GO_FILE}", 1))
    wait_until(lambda: hpcnb.logs(runs)["log"].item())
    write_file("data", "new")
    Path("go").touch()
    assert get_states(hpcnb.wait(runs)) == {"a_1": "stale"}


@pytest.mark.parametrize(
    ("command", "settings", "is_change"),
    [
        ("cat data/a", {}, False),
        ("cat data/*", {}, True),
        ("ls data", {}, True),
        ("true", {"inputs": "data"}, True),
        ("true", {"source_files": "data/**"}, True),
        ("true", {"source_files": "data/a"}, False),
        ("cat ../../config/data/*", {}, True),
    ],
)
def test_added_file_is_a_change_only_where_the_run_names_it(command, settings, is_change):
    write_file("config/data/a", "1")
    runs = hpcnb.sweep("a", command, 1, **settings)
    submit_and_wait(runs)
    write_file("config/data/b", "2")
    reasons = [reason.removeprefix("config/") for reason in read_reasons(runs).values()]
    assert reasons == (["data/b was added"] if is_change else [])


def test_run_receives_only_its_source_files():
    for path in ("fit.sh", "plot.sh", "lib/deep/a.py", "data/x.csv", "data/y.csv"):
        write_file(f"config/{path}", path)
    command = "find -L . -type f ! -name run.log ! -name command.sh | sort"
    runs = hpcnb.sweep(
        "fit_$sample", command, 1, sample=["x", "y"], inputs="data",
        source_files="fit.sh,**/*.py,data/$sample.csv",
    )  # fmt: skip
    submit_and_wait(runs)
    assert read_run_log("fit_x_1").split() == ["./data/x.csv", "./fit.sh", "./lib/deep/a.py"]
    write_file("config/data/y.csv", "edited")
    assert read_reasons(runs) == {"fit_y_1": "data/y.csv changed"}


def test_adding_source_files_to_finished_runs_narrows_their_sources():
    write_file("config/sim.sh", "true")
    write_file("config/plot.sh", "true")
    runs = hpcnb.sweep("a", "bash sim.sh", 1)
    submit_and_wait(runs)
    write_file("config/plot.sh", "false")
    assert read_states(runs) == {"a_1": "stale"}
    for narrowed_runs in (runs.assign(source_files="sim.sh"),) * 2:
        status = update_and_wait(pd.concat([narrowed_runs, narrowed_runs.assign(name="b")]))
        assert status[["state", "attempt"]].to_numpy().tolist() == [["done", 1]] * 2


def test_source_file_that_does_not_exist_is_rejected_by_name():
    write_file("config/sim.sh", "true")
    with pytest.raises(hpcnb.Error, match=r"a_1: source_files: no file matches smi\.sh"):
        hpcnb.submit(hpcnb.sweep("a", "true", 1, source_files="smi.sh"))
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("script", "figure", "is_source"),
    [
        ("true", "figure.png", False),
        ("true", "figures/figure.pdf", False),
        (": 'savefig(\"figure.png\")'", "figure.png", False),
        ("cat mask.png", "mask.png", True),
        ("cat *.png", "mask.png", True),
        ("ls images", "images/cell.jpg", True),
    ],
)
def test_figure_in_the_project_is_a_source_only_if_it_is_referenced(script, figure, is_source):
    write_file("sim.sh", script)
    write_file(figure, "first")
    runs = hpcnb.sweep("a", "bash sim.sh", 1)
    submit_and_wait(runs, config_dir=".")
    write_file(figure, "second")
    write_file("another.png", "new")
    assert read_reasons(runs) == ({"a_1": f"{figure} changed"} if is_source else {})


def test_queued_runs_share_one_copy_of_an_input():
    write_file("config/data/table", "submitted")
    gate = hpcnb.sweep("gate", WAIT_FOR_GO_FILE, 0, inputs="data")
    runs = hpcnb.sweep("a", "cat data/table", [1, 2], inputs="data", after="gate")
    hpcnb.submit(pd.concat([gate, runs]))
    write_file("config/data/table", "edited")
    Path("go").touch()
    assert list(hpcnb.logs(hpcnb.wait("results"))["log"][1:]) == ["submitted"] * 2
    (copy,) = Path("results/.hpcnb/inputs").rglob("table")
    assert copy.stat().st_mode & 0o222 == 0


@pytest.mark.parametrize("is_large", [False, True])
def test_run_that_modifies_an_input_fails_and_no_more_start(monkeypatch, is_large):
    if is_large:
        monkeypatch.setattr("hpcnb.service.sources.snapshot.MAX_COPIED_INPUT_BYTES", 3)
    write_file("config/data/table", "precious")
    command = "if [ $seed$HPCNB_ATTEMPT = 11 ]; then sed -i s/p/x/ data/table; fi; cat data/table"
    runs = hpcnb.sweep("a", command, [1, 2], inputs="data", slots=1)
    status = submit_and_wait(runs)
    assert set(status["state"]) == {"failed"} and not Path("results/a_2").exists()
    assert status["reason"].str.contains("input .*data/table").all()
    assert Path("config/data/table").read_text() == ("xrecious" if is_large else "precious")
    if not is_large:
        assert list(hpcnb.logs(hpcnb.wait(hpcnb.resubmit(runs)))["log"]) == ["precious"] * 2


def test_large_file_is_compared_by_size_and_mtime():
    with open("large", "wb") as file:
        file.truncate(50 * 2**30)  # sparse; hashing it would exceed the test's time limit
    runs = hpcnb.sweep("a", "ls ../../large", 1)
    assert get_states(submit_and_wait(runs)) == {"a_1": "done"}
    Path("large").touch()
    assert read_reasons(runs) == {"a_1": "large changed"}


def test_each_distinct_file_costs_one_stat(monkeypatch):
    write_file("config/k", "1")
    write_file("sim.sh", "true")
    runs = hpcnb.sweep("a", "bash ../../sim.sh", range(5), rate=[1, 2])
    submit_and_wait(runs[:5])
    submit_and_wait(runs)
    paths, real_stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **kw: paths.append(path) or real_stat(path, **kw))
    assert set(hpcnb.status(runs)["state"]) == {"done"}
    assert [paths.count(os.path.abspath(name)) for name in ("config/k", "sim.sh")] == [1, 1]


@pytest.mark.parametrize("relocate", [shutil.move, shutil.copytree])
@pytest.mark.parametrize("config_dir", ["config", "."])
def test_relocated_project_uses_its_own_files(working_directory, monkeypatch, relocate, config_dir):
    write_file(f"old/{config_dir}/sim.sh", "test $seed = 1")
    write_file("old/outside.txt", "")
    monkeypatch.chdir("old")
    runs = hpcnb.sweep("a", "bash sim.sh ../../outside.txt", [1, 2])
    submit_and_wait(runs, config_dir=config_dir)
    monkeypatch.chdir(relocate(working_directory / "old", working_directory / "new"))
    assert read_states(runs) == {"a_1": "done", "a_2": "failed"}
    write_file(f"{config_dir}/sim.sh", "true")
    with pytest.raises(hpcnb.Error, match=r"sim\.sh in config_dir changed"):
        hpcnb.resubmit("results")
    status = hpcnb.wait(hpcnb.resubmit("results", on_change="rerun"))
    assert get_states(status) == {"a_1": "stale", "a_2": "done"}
    assert read_reasons(runs) == {"a_1": "sim.sh changed"}


def test_moved_project_whose_dest_dir_stays_uses_its_own_files(working_directory, monkeypatch):
    write_file("old/config/sim.sh", "false")
    monkeypatch.chdir("old")
    submit_and_wait(hpcnb.sweep("a", "bash sim.sh", 1), dest_dir="../scratch")
    monkeypatch.chdir(shutil.move(working_directory / "old", working_directory / "new"))
    write_file("config/sim.sh", "true")
    status = hpcnb.wait(hpcnb.resubmit("../scratch", on_change="rerun"))
    assert get_states(status) == {"a_1": "done"}


def test_deleted_config_dir_is_a_change_but_archived_results_stay_done(monkeypatch):
    write_file("config/k", "1")
    runs = hpcnb.sweep("a", "cat k", 1)
    submit_and_wait(runs)
    shutil.rmtree("config")
    assert read_states(runs) == {"a_1": "stale"}
    with pytest.raises(hpcnb.Error, match=r"config_dir .* is not a directory"):
        hpcnb.update_runs(runs)
    Path("archive").mkdir()
    shutil.move("results", "archive")
    assert read_states(hpcnb.status("archive/results")) == {"a_1": "done"}


def test_credentials_reach_the_run_and_are_not_stored(monkeypatch):
    monkeypatch.setenv("TOKEN", "/swordfish*.1")
    for path in (".env", "keys/server.pem", ".ssh/config", "data/.netrc"):
        write_file(f"config/{path}", "swordfish")
    command = "cd .; grep -q word .env keys/server.pem .ssh/config data/.netrc; test -n $TOKEN"
    runs = hpcnb.sweep("a", command, 1, inputs="data")
    assert get_states(submit_and_wait(runs)) == {"a_1": "done"}
    paths = [path for path in Path("results").rglob("*") if not path.is_symlink()]
    assert [path for path in paths if path.is_file() and b"swordfish" in path.read_bytes()] == []
    write_file("config/.env", "RATE=2")
    assert read_reasons(runs) == {"a_1": ".env changed"}


def test_function_that_captures_environ_neither_stores_nor_hashes_it(monkeypatch):
    cell = """
        from os import environ
        df = hpcnb.sweep("f", lambda seed: environ["HPCNB_RUN"], 1)
        assert hpcnb.collect(submit_and_wait(df))["value"].item() == "f_1"
    """
    for token in ("swordfish", "swordfish-2"):
        monkeypatch.setenv("TOKEN", token)
        run_cells(cell)
    paths = filter(Path.is_file, Path("results").rglob("*"))
    assert [path for path in paths if b"swordfish" in path.read_bytes()] == []


def test_missing_environment_fails_the_run_and_resubmit_recovers(private_home):
    runs = hpcnb.parse_runlist(f"0 gate {WAIT_FOR_GO_FILE}; exit 1\n1 a true\nafter a gate")
    Path("go").touch()
    submit_and_wait(runs)
    shutil.rmtree(private_home / "state")
    run = hpcnb.wait(hpcnb.accept(runs)).loc["a_1"]
    assert run["state"] == "failed" and "XDG_STATE_HOME" in run["reason"]
    assert set(hpcnb.wait(hpcnb.resubmit(runs))["state"]) == {"done"}


def test_collect_separates_two_versions_of_one_name():
    write_file("config/k", "x\n1")
    submit_and_wait(hpcnb.parse_runlist("1..2 a cp k out.csv\n1 b cp k out.csv"))
    submit_and_wait(hpcnb.sweep("a", "cp k out.csv", 3))
    assert "version" not in hpcnb.collect("results", "out.csv")
    write_file("config/k", "x\n2")
    submit_and_wait(hpcnb.sweep("a", "cp k out.csv", 4), on_change="keep")
    with pytest.warns(MixedVersions, match="the runs of a had different sources"):
        table = hpcnb.collect("results", "out.csv")
    assert table[["x", "version"]].to_numpy().tolist() == [[1, 1]] * 4 + [[2, 2]]


@pytest.mark.parametrize("edit", ["file", "command"])
def test_new_seeds_rerun_the_outdated_seeds_of_their_name(edit):
    write_file("config/k", "1")
    submit_and_wait(hpcnb.sweep("a", "cat k", [1, 2]))
    write_file("config/k", "2" if edit == "file" else "1")
    new_runs = hpcnb.sweep("a", "cat k" if edit == "file" else "printf 2", 3)
    with pytest.raises(hpcnb.Error, match="a_1 and 1 more"):
        hpcnb.submit(new_runs)
    hpcnb.submit(new_runs, on_change="rerun")
    assert list(hpcnb.logs(hpcnb.wait("results"))["log"]) == ["2"] * 3


PACKAGE_CELL = """
def compute_value(seed):
    from model import core
    return core.get_value()
df = hpcnb.sweep("f", compute_value, 1)
"""


def test_only_the_modules_that_a_function_imports_are_its_sources():
    write_file("model/__init__.py", "")
    write_file("model/core.py", "from .rates import RATE\ndef get_value(): return RATE")
    write_file("model/rates.py", "RATE = 1")
    write_file("model/plots.py", "")
    run_cells(PACKAGE_CELL, "submit_and_wait(df)")
    write_file("model/plots.py", "COLOR = 'red'")
    write_file("model/rates.py", '"A docstring."\n\nRATE = (1)  # a comment')
    run_cells(PACKAGE_CELL, "assert hpcnb.collect(df)['value'].item() == 1")
    write_file("model/rates.py", "RATE = 22")
    assert read_reasons(hpcnb.status("results")) == {"f_1": "model/rates.py changed"}
    hpcnb.wait(hpcnb.force_rerun("results"))  # with no function in this process
    run_cells(PACKAGE_CELL, "assert hpcnb.collect(df)['value'].item() == 22")


@pytest.mark.parametrize("argument", ["data=str(PATH)", "data=PATH", "data=[[PATH]]", ""])
def test_data_file_that_a_function_names_is_tracked(argument):
    cell = f"""
        from pathlib import Path
        PATH = Path("data.txt").absolute()
        function = {"lambda seed, data: 1" if argument else "lambda seed: PATH.read_text()"}
        df = hpcnb.sweep("f", function, 1, {argument})
    """
    write_file("data.txt", "1")
    run_cells(cell, "assert submit_and_wait(df)['state'].item() == 'done'")
    write_file("data.txt", "2")
    run_cells(cell, "assert hpcnb.status(df)['reason'].item() == 'data.txt changed'")


@pytest.mark.parametrize(
    "expression",
    [
        "(ROOT / 'data' / f'{sample}.csv').read_text()",
        "len(pd.read_csv(f'../../data/{sample}.csv'))",
        "multiprocessing.get_context('fork').Pool(1)"
        ".apply(Path.read_text, [ROOT / f'data/{sample}.csv'])",
    ],
)
def test_file_whose_path_a_function_computes_is_tracked(expression):
    cell = f"""
        import multiprocessing, tempfile
        from pathlib import Path
        ROOT = Path.cwd()
        def fit_sample(sample):
            cache_path = ROOT / "cache"
            cache_path.with_suffix(f".{{sample}}").write_text(cache_path.read_text() + sample)
            cache_path.with_suffix(f".{{sample}}").replace(cache_path)
            with tempfile.NamedTemporaryFile() as file:
                Path(file.name).read_bytes()
            hpcnb.submit(hpcnb.sweep("child", "true", 1), quiet=True)
            return {expression}
        df = hpcnb.sweep("f", fit_sample, 1, sample=["a", "b"])
    """
    for path in ("data/a.csv", "data/b.csv", "cache"):
        write_file(path, "x\n1")
    run_cells(cell, "assert set(submit_and_wait(df)['state']) == {'done'}")
    write_file("data/b.csv", "x\n2")
    assert read_reasons(hpcnb.wait("results")) == {"f_sample-b_1": "data/b.csv changed"}
    assert all("profile" not in str(files) for files in hpcnb.get_provenance("results")["sources"])
    run_cells(cell, "assert list(hpcnb.wait(hpcnb.update_runs(df))['attempt']) == [1, 2]")


def test_file_that_a_module_reads_on_import_is_a_source_but_the_script_is_not():
    write_file("table.txt", "1")
    write_file("model.py", "TEXT = open(__file__.replace('model.py', 'table.txt')).read()")
    script = (
        "import hpcnb, model, warnings\n"
        "df = hpcnb.sweep('f', lambda: warnings.warn('shows a line') or model.TEXT, 1)\n"
        "hpcnb.wait(hpcnb.submit(df))\n"
    )
    write_file("study.py", script)
    subprocess.run([sys.executable, "study.py"], check=True)
    assert "shows a line" in read_run_log("f_1")
    sources = hpcnb.get_provenance("results")["sources"].item()
    assert sorted(map(os.path.basename, sources)) == ["model.py", "table.txt"]


def test_edit_to_the_class_of_a_parameter_makes_the_run_stale():
    cell_template = """
        import dataclasses
        @dataclasses.dataclass
        class Model:
            depth: int
            def predict(self):
                return {}
        df = hpcnb.sweep("f", lambda seed, model: model.predict(), 1, model=[Model(2)])
    """
    run_cells(cell_template.format(1), "submit_and_wait(df)")
    run_cells(cell_template.format(1), "assert hpcnb.status(df)['state'].item() == 'done'")
    check = "assert hpcnb.status(df)['reason'].item() == 'the value of model changed'"
    run_cells(cell_template.format(2), check)
