"""A run is `done` only while its code, input files and parent runs are unchanged."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import hpcnb
from programs import read_states, run_cells, submit_and_wait, write_file

pytestmark = pytest.mark.usefixtures("working_directory")


def assert_edit_makes_run_stale(cell_template, old_source, new_source):
    """Submit `cell_template` with `old_source`; assert that `new_source` makes the run stale."""
    run_cells(
        cell_template.format(old_source),
        """
        status = submit_and_wait(df)
        assert status["state"].item() == "done", status["reason"].item()
        """,
    )
    run_cells(
        cell_template.format(new_source),
        """
        stored_value, current_value = hpcnb.collect("results")["value"].item(), compute_value(1)
        assert stored_value != current_value, "test precondition: the two values must differ"
        state = hpcnb.status(df)["state"].item()
        assert state == "stale", f"{state=}, but {stored_value=} and {current_value=}"
        """,
    )


def test_aggregation_glob_does_not_match_backups():
    def build_experiment(value):
        return hpcnb.parse_runlist(
            f"1..2 fit echo {value} > x\n0 all cat ../fit_*/x > seen\nafter all fit"
        )

    submit_and_wait(build_experiment(50))
    submit_and_wait(build_experiment(100), on_change="rerun")
    hpcnb.wait(hpcnb.resubmit(build_experiment(100)))
    assert Path("results/all_0/seen").read_text().split() == ["100", "100"]


def test_config_edit_makes_frame_status_stale():
    write_file("config/k", "1")
    df = hpcnb.sweep("a", "cat k", 1)
    submit_and_wait(df)
    write_file("config/k", "2")
    assert read_states(df) == {"a_1": "stale"}
    assert read_states("results") == {"a_1": "done"}  # status(dest_dir) does not compare sources


def test_adding_seeds_after_config_edit_is_rejected():
    write_file("config/k", "1")
    submit_and_wait(hpcnb.sweep("a", "cat k", [1, 2]))
    write_file("config/k", "2")
    with pytest.raises(hpcnb.Error, match=r"\bk\b"):
        submit_and_wait(hpcnb.sweep("a", "cat k", [3, 4]))


def test_added_parents_invalidate_run_after_on_change_keep():
    def build_experiment(last_seed):
        return hpcnb.parse_runlist(
            f"1..{last_seed} a cat k\n0 sum ls -d ../a_* > seen\nafter sum a"
        )

    write_file("config/k", "1")
    submit_and_wait(build_experiment(2))
    write_file("config/k", "1 # a comment")
    submit_and_wait(build_experiment(2), on_change="keep")
    submit_and_wait(build_experiment(4))
    parent_count = len(Path("results/sum_0/seen").read_text().split())
    assert parent_count == 4 or read_states(build_experiment(4))["sum_0"] == "stale"


def test_script_outside_config_dir_is_tracked():
    write_file("sim.sh", "echo 1")
    df = hpcnb.sweep("a", f"bash {Path('sim.sh').resolve()}", 1)
    submit_and_wait(df)
    write_file("sim.sh", "echo 22")
    assert read_states(df) == {"a_1": "stale"}


@pytest.mark.parametrize("inputs", ["data/table", "data"])
def test_modified_input_makes_run_stale(inputs):
    write_file("config/data/table", "old")
    df = hpcnb.sweep("a", "cat data/table", 1, inputs=inputs)
    submit_and_wait(df)
    write_file("config/data/table", "newer")
    assert read_states(df) == {"a_1": "stale"}


def test_run_cannot_overwrite_original_input():
    write_file("config/table", "precious")
    submit_and_wait(hpcnb.sweep("a", "echo oops > table", 1, inputs="table"))
    assert Path("config/table").read_text() == "precious"


def test_edit_invalidates_only_runs_that_list_file_in_source_files():
    write_file("config/sim.sh", "echo 1")
    write_file("config/plot.sh", "echo 1")
    df = hpcnb.parse_runlist(
        "1..2 sim bash sim.sh\n0 plot bash plot.sh\nafter plot sim\n"
        "with sim source_files=sim.sh\nwith plot source_files=plot.sh"
    )
    submit_and_wait(df)
    write_file("config/plot.sh", "echo 2")
    assert read_states(df) == {"sim_1": "done", "sim_2": "done", "plot_0": "stale"}
    updated_status = hpcnb.wait(hpcnb.update_runs(df))
    assert updated_status["attempt"].to_dict() == {"sim_1": 1, "sim_2": 1, "plot_0": 2}


def test_removed_run_is_excluded_from_aggregation():
    def build_experiment(samples):
        command = 'while read -r parent; do cat "$parent/x"; done < "$HPCNB_PARENTS_FILE" > seen'
        fit_runs = hpcnb.sweep("fit_$sample", "echo $sample > x", 0, sample=samples)
        return pd.concat([fit_runs, hpcnb.sweep("all", command, 0, after="fit_*")])

    assert set(submit_and_wait(build_experiment(["a", "b", "c"]))["state"]) == {"done"}
    hpcnb.remove_runs(hpcnb.status("results").query("sample == 'b'"))
    hpcnb.wait(hpcnb.update_runs(build_experiment(["a", "c"])))
    assert Path("results/all_0/seen").read_text().split() == ["a", "c"]


def test_resubmit_reruns_run_with_deleted_directory():
    df = hpcnb.sweep("a", "touch out", [1, 2])
    submit_and_wait(df)
    shutil.rmtree("results/a_2")
    hpcnb.wait(hpcnb.resubmit(df))
    assert Path("results/a_2/out").exists()


def test_expect_file_applies_to_later_attempts():
    df = hpcnb.sweep("a", "true", 1)
    submit_and_wait(df)
    assert hpcnb.wait(hpcnb.resubmit(df, expect_file="out"))["state"].item() == "failed"


def test_dest_dir_contains_no_secrets(monkeypatch):
    monkeypatch.setenv("TRACKER_API_KEY", "swordfish-1")
    write_file(".env", "PASSWORD=swordfish-2")
    status = submit_and_wait(hpcnb.sweep("a", 'test -n "$TRACKER_API_KEY"', 1), config_dir=".")
    assert status["state"].item() == "done"
    paths = Path("results").rglob("*")
    regular_files = [path for path in paths if path.is_file() and not path.is_symlink()]
    assert [path for path in regular_files if b"swordfish" in path.read_bytes()] == []


def test_captured_dtype_change_makes_run_stale():
    cell_template = """
        grades = pd.Series(pd.Categorical(["low", "high"], {}, ordered=True))
        def compute_value(seed):
            return grades.max()
        df = hpcnb.sweep("a", compute_value, 1)
    """
    assert_edit_makes_run_stale(cell_template, '["high", "low"]', '["low", "high"]')


def test_enum_member_value_edit_makes_run_stale():
    cell_template = """
        import enum
        class Dose(enum.Enum):
            HIGH = {}
        def compute_value(seed):
            return Dose.HIGH.value
        df = hpcnb.sweep("a", compute_value, 1)
    """
    assert_edit_makes_run_stale(cell_template, "1", "2")


def test_cached_property_edit_makes_run_stale():
    cell_template = """
        import functools
        class Model:
            @functools.cached_property
            def layer_count(self):
                return {}
        def compute_value(seed):
            return Model().layer_count
        df = hpcnb.sweep("a", compute_value, 1)
    """
    assert_edit_makes_run_stale(cell_template, "1", "2")


def test_global_in_query_string_is_tracked_or_run_is_not_done():
    """Only the query string refers to `threshold`. If the run receives it, it must be hashed."""
    cell_template = """
        threshold = {}
        table = pd.DataFrame(dict(a=[1, 2, 3]))
        def count_rows(seed):
            return len(table.query("a > @threshold"))
    """
    run_cells(
        cell_template.format(1),
        """
        try:
            status = submit_and_wait(hpcnb.sweep("a", count_rows, 1))
        except hpcnb.Error as error:
            assert "threshold" in str(error)
        else:
            if status["state"].item() == "done":
                value = hpcnb.collect(status)["value"].item()
                assert value == 2, f"state is 'done' with {value=}, expected 2"
    """,
    )
    if not Path("results/a_1").exists() or read_states("results") != {"a_1": "done"}:
        return
    run_cells(
        cell_template.format(2),
        """
        state = hpcnb.status(hpcnb.sweep("a", count_rows, 1))["state"].item()
        assert state == "stale", f"{state=} after threshold changed from 1 to 2"
    """,
    )


def test_resubmit_reruns_finished_run_with_changed_command():
    submit_and_wait(hpcnb.sweep("a", "echo old", 1))
    df = hpcnb.sweep("a", "echo new", 1)
    status = hpcnb.wait(hpcnb.resubmit(df, on_change="rerun"), timeout=30)
    assert hpcnb.logs(status)["log"].item() == "new"


def test_resubmit_restores_dependents_that_were_cancelled_with_the_run():
    text = "1 a until [ -e ../start ]; do sleep 0.1; done\n0 summary true\nafter summary a"
    df = hpcnb.submit(hpcnb.parse_runlist(text), backend="local")
    hpcnb.cancel(df.loc[["a_1"]])
    hpcnb.wait(df, timeout=30)
    Path("results/start").touch()
    hpcnb.resubmit(df.loc[["a_1"]])
    assert set(hpcnb.wait(df, timeout=30)["state"]) == {"done"}


def test_newest_backup_is_restored_after_an_older_one_was_deleted():
    for version in (1, 2, 3):
        submit_and_wait(hpcnb.sweep("a", f"echo v{version}", 1), on_change="rerun")
    (oldest_backup,) = Path("results").rglob("a_1_bak")
    shutil.rmtree(oldest_backup)
    submit_and_wait(hpcnb.sweep("a", "echo v4", 1), on_change="rerun")
    shutil.rmtree("results/a_1")
    hpcnb.restore_backups("results")
    assert Path("results/a_1/run.log").read_text() == "v3\n"


USER_MODULE_CELL = """
import user_module
def compute_value(seed):
    return user_module.get_value()
df = hpcnb.sweep("f", compute_value, 1)
"""


def test_module_edit_makes_run_stale():
    write_file("user_module.py", "def get_value(): return 1")
    run_cells(USER_MODULE_CELL, "submit_and_wait(df)")
    write_file("user_module.py", "def get_value(): return 22")
    run_cells(USER_MODULE_CELL, "assert hpcnb.status(df)['state'].item() == 'stale'")


def test_waiting_run_imports_module_snapshot():
    write_file("user_module.py", "def get_value(): return 1")
    run_cells(
        USER_MODULE_CELL,
        """
        blocking_run = hpcnb.sweep("gate", "until [ -e ../go ]; do sleep 0.1; done", 0)
        hpcnb.submit(pd.concat([blocking_run, df.assign(after="gate")]), backend="local")
        open("user_module.py", "w").write("def get_value(): return 22")
        open("results/go", "w").close()
        status = hpcnb.wait("results", timeout=30).query("name == 'f'")
        value = hpcnb.collect(status, states=("done", "stale"))["value"].item()
        assert value == 1, value
    """,
    )


@pytest.mark.parametrize(
    ("sizes", "docstring", "expected_state"),
    [("[1, 9]", "old", "stale"), ("[1, 2]", "new", "done")],
)
def test_digest_includes_class_attribute_but_not_docstring(sizes, docstring, expected_state):
    cell_template = """
        class Model:
            sizes = {}
        def sum_sizes(seed):
            "{}"
            return sum(Model.sizes)
        df = hpcnb.sweep("f", sum_sizes, 1)
    """
    run_cells(cell_template.format("[1, 2]", "old"), "submit_and_wait(df)")
    run_cells(
        cell_template.format(sizes, docstring),
        f"assert hpcnb.status(df)['state'].item() == {expected_state!r}",
    )


def test_unresolved_lazy_import_runs_and_has_stable_digest():
    """The first call in the notebook replaces the lazy import object with the module."""
    run_cells("""
        lazy import colorsys
        def compute_hue(seed):
            return colorsys.rgb_to_hsv(0, seed, seed)[0]
        df = hpcnb.sweep("f", compute_hue, 1)
        status = submit_and_wait(df)
        assert status["state"].item() == "done", status["reason"].item()
        assert hpcnb.collect(df)["value"].item() == 0.5
        assert compute_hue(1) == 0.5
        for frame in (df, hpcnb.sweep("f", compute_hue, 1)):
            state = hpcnb.status(frame)["state"].item()
            assert state == "done", f"{state=} after compute_hue was called in the notebook"
    """)
