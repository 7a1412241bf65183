"""Runs that execute in a node's scratch directory."""

import os

import pytest

from programs import get_states, read_run_log, run_experiment, write_config_file

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize(
    ("last_step", "expected_state"),
    [("true", "done"), ("false", "failed"), ("sleep 60", "timeout")],
)
def test_scratch_directory_is_copied_back_after_any_outcome(
    last_step, expected_state, working_directory, monkeypatch
):
    write_config_file("deleted", "x")
    (working_directory / "node").mkdir()
    monkeypatch.setenv("TMPDIR", str(working_directory / "node"))
    command = f"pwd; rm deleted; mkdir d; echo x | gzip > d/own.gz; {last_step}"
    assert get_states(run_experiment(f"set scratch 1\nset walltime 0.0005\n1 a {command}")) == {
        "a_1": expected_state
    }
    assert read_run_log("a_1").startswith(str(working_directory / "node")) and not os.listdir(
        "node"
    )
    assert os.listdir("results/a_1/d") == ["own.gz"]  # it is not decompressed
    assert sorted(os.listdir("results/a_1")) == ["command.sh", "d", "run.log"]
