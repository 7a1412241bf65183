"""`max_walltime`, `max_mem_request` and `max_failures`, on the local backend."""

from pathlib import Path

import pytest

import hpcnb
from hpcnb.system.oom_kills import count_oom_kills
from programs import run_cli, write_config_file

pytestmark = pytest.mark.usefixtures("working_directory")


def submit_and_wait(runs, **settings):
    return hpcnb.wait(hpcnb.submit(runs, **settings), timeout=60)


def test_walltime_doubles_up_to_max_walltime():
    runs = hpcnb.sweep(
        "a", "echo $walltime >> ../../limits$duration; sleep $duration", 1, duration=[1.5, 60]
    )
    status = submit_and_wait(runs, walltime="1s", max_walltime="3s")

    assert status["state"].tolist() == ["done", "timeout"]
    assert [round(float(text) * 3600) for text in Path("limits60").read_text().split()] == [1, 2, 3]
    assert hpcnb.status(runs)["state"].tolist() == ["done", "timeout"]
    assert status["reason"].iloc[1].startswith("at max_walltime (0:00:03): reached")


def test_mem_request_doubles_only_after_a_kill():
    runs = hpcnb.parse_runlist(
        "1 fits echo $mem_request; (( $mem_request >= 4 )) || sh -c 'kill -KILL $$'\n"
        "1 large echo $mem_request >> ../../requests; sh -c 'kill -KILL $$'\n"
        "1 broken false"
    )
    status = submit_and_wait(runs, mem_request=1, max_mem_request=6)

    assert status["state"].tolist() == ["done", "failed", "failed"]
    assert status["attempt"].tolist() == [3, 4, 1]
    assert list(map(float, Path("requests").read_text().split())) == [1, 2, 4, 6]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_walltime": 4}, "max_walltime needs walltime"),
        ({"max_mem_request": "1G", "mem_request": 2}, "is 1, which is less than mem_request, 2"),
        ({"max_failures": 0}, "max_failures must be an integer from 1"),
    ],
)
def test_inconsistent_limits_are_rejected(settings, message):
    with pytest.raises(hpcnb.Error, match=message):
        hpcnb.submit(hpcnb.sweep("a", "true", 1), **settings)
    assert not Path("results").exists()


def test_max_failures_holds_only_that_name_until_it_is_resubmitted():
    runs = hpcnb.parse_runlist(
        "1..20 a test -d ../../fixed\n1..3 b true\n1 child true\nafter child a"
    )
    status = submit_and_wait(runs, max_failures=3, slots=1)

    counts = status.groupby(["name", "state"]).size().to_dict()
    assert counts == {
        ("a", "failed"): 3,
        ("a", "held"): 17,
        ("b", "done"): 3,
        ("child", "blocked"): 1,
    }
    assert "max_failures is 3" in status.loc["a_20", "reason"]
    Path("fixed").mkdir()
    hpcnb.resubmit("results")
    assert set(hpcnb.wait("results", timeout=60)["state"]) == {"done"}


def test_steps_after_a_kill_run_only_once_when_it_resumes_from_a_checkpoint():
    step = "sh -c '[ -e saved ] || { touch saved; exit 85; }; [ $0 = 4 ] || kill -KILL $$'"
    runs = hpcnb.sweep("a", f"{step} ${{mem_request%.0}}; echo summary >> rows", 1)
    status = submit_and_wait(runs, mem_request=1, max_mem_request=4).iloc[0]

    assert (status["state"], status["attempt"], status["segment"]) == ("done", 1, 4)
    assert Path("results/a_1/rows").read_text() == "summary\n"


def test_command_line_resubmit_gives_held_runs_the_corrected_script():
    write_config_file("sim.sh", "exit 1")
    submit_and_wait(hpcnb.sweep("a", "sh sim.sh", range(6)), max_failures=2, slots=1)
    write_config_file("sim.sh", "exit 0")
    assert run_cli("resubmit", "results", "--submit", "--on-change", "rerun").returncode == 0

    assert set(hpcnb.wait("results", timeout=60)["state"]) == {"done"}


def test_update_runs_replaces_held_runs():
    submit_and_wait(hpcnb.sweep("a", "false", range(6)), max_failures=1, slots=1)
    hpcnb.update_runs(runs := hpcnb.sweep("a", "true", range(6)))

    assert set(hpcnb.wait(runs, timeout=60)["state"]) == {"done"}


@pytest.mark.parametrize(
    ("membership", "events_path"),
    [
        ("0::/job/task\n", "job/task/memory.events"),
        ("5:cpu:/other\n4:memory:/job\n0::/\n", "memory/job/memory.oom_control"),
    ],
)
def test_oom_kills_are_read_from_both_cgroup_versions(tmp_path, membership, events_path):
    for path, text in (
        ("proc/self/cgroup", membership),
        (f"sys/fs/cgroup/{events_path}", "oom_kill_disable 0\noom 7\noom_kill 2\n"),
    ):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)

    assert count_oom_kills(str(tmp_path)) == 2
