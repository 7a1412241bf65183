"""What an executor adds to a process pool: runs, batches, limits and shared arguments."""

import os
import random
import shutil
import sys
import threading
import time
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from multiprocessing import shared_memory
from pathlib import Path

import numpy as np
import pytest

import hpcnb
from hpcnb.system.polling import wait_until

pytestmark = pytest.mark.usefixtures("working_directory")


def create_gate():
    """Return a function that blocks until the file `open` exists in the working directory."""

    path = os.path.abspath("open")

    def wait_for_gate():
        while not os.path.exists(path):
            time.sleep(0.01)

    return wait_for_gate


def test_calls_are_runs_and_executors_never_share_them():
    with hpcnb.Executor() as first, hpcnb.Executor() as second:
        pending = [first.submit(abs, -1), second.submit(abs, -2), first.submit(int, "x")]
    with hpcnb.Executor() as rerun:
        pending.append(rerun.submit(abs, -3))
    assert [future.exception() is None and future.result() for future in pending] == [
        1,
        2,
        False,
        3,
    ]
    status = hpcnb.status("results").loc[[future.run for future in pending]]
    assert list(status["state"]) == ["done", "done", "failed", "done"]
    assert status["reason"].iloc[2].startswith("ValueError: invalid literal")
    assert status["command"].iloc[0].startswith("<function abs ")
    assert list(hpcnb.collect(status[status["state"] == "done"])["value"]) == [1, 2, 3]


def test_global_random_numbers_differ_between_calls_and_executors():
    values = []
    for _ in range(2):
        with hpcnb.Executor(initializer=random.seed, initargs=(0,)) as executor:
            values += executor.map(lambda _: random.random(), range(2))
    assert len(set(values)) == 4


def test_ten_thousand_calls_make_few_entries_and_files():
    with hpcnb.Executor(1) as executor:
        gate = executor.submit(create_gate())
        assert wait_until(gate.running, 60)
        pending = [executor.submit(abs, index) for index in range(10_000)]
        assert wait_until(lambda: len(hpcnb.status("results")) == 10_001, 60, 0.3)
        assert sum(thread.name == "hpcnb executor" for thread in threading.enumerate()) == 1
        executor.shutdown(wait=False, cancel_futures=True)
        Path("open").touch()
    assert all(future.cancelled() for future in pending) and gate.result() is None
    assert hpcnb.status("results")["submitted"].nunique() <= 12
    assert len(os.listdir("results/.hpcnb/private")) <= 70
    assert hpcnb.status("results")["state"].value_counts()["cancelled"] == 10_000


def test_cancel_succeeds_exactly_for_the_calls_that_never_run():
    generator = random.Random(1)
    with hpcnb.Executor(2) as executor:
        pending = []
        for index in range(30):
            pending.append(executor.submit(os.mkdir, f"call{index}"))
            time.sleep(generator.uniform(0, 0.04))
            if generator.random() < 0.7:
                generator.choice(pending[-6:]).cancel()
        assert not futures.wait(pending, timeout=120).not_done
    has_run = [os.path.isdir(f"call{index}") for index in range(30)]
    assert [not future.cancelled() for future in pending] == has_run
    assert 0 < sum(has_run) < 30


def test_arguments_and_closures_are_captured_at_the_call():
    small, large, offset = [0], np.zeros(100_000), 0
    with hpcnb.Executor() as executor:
        pending = []
        for index in (1, 2, 2):
            small[0] = large[-1] = offset = index
            pending.append(executor.submit(lambda a, b: (a[0], b[-1], offset), small, b=large))  # noqa: B023
    assert [future.result() for future in pending] == [(1, 1, 1), (2, 2, 2), (2, 2, 2)]
    sizes = [path.stat().st_size for path in Path("results/.hpcnb/private").iterdir()]
    assert sum(size > 800_000 for size in sizes) == 2


def test_a_crash_or_a_timeout_fails_only_its_own_future():
    with hpcnb.Executor(2, walltime=2 / 3600) as executor:
        timeout, crash = executor.submit(time.sleep, 60), executor.submit(os.abort)
        with pytest.raises(BrokenProcessPool, match=r"abort-.*SIGABRT"):
            crash.result()
        assert isinstance(timeout.exception(), TimeoutError)
    with hpcnb.Executor() as executor:
        assert executor.submit(abs, -1).result() == 1


def test_an_exception_that_cannot_be_pickled_keeps_its_type():
    class LockError(OSError):
        def __init__(self, code, *, lock):
            super().__init__(f"code {code}")
            self.code, self.lock = code, lock

    def raise_error(has_lock):
        raise LockError(3, lock=has_lock and threading.Lock())

    with hpcnb.Executor() as executor:
        pending = [executor.submit(raise_error, has_lock) for has_lock in (True, False)]
    for error in (future.exception() for future in pending):
        assert type(error) is LockError and error.args == ("code 3",) and error.code == 3
        assert "in raise_error" in str(error.__cause__)
    assert pending[0].exception().lock.startswith("<unlocked _thread.lock")


def test_cancelling_or_deleting_the_runs_completes_their_futures():
    with hpcnb.Executor(1) as executor:
        running, waiting = executor.submit(create_gate()), executor.submit(abs, 1)
        assert wait_until(running.running, 60)
        hpcnb.cancel("results")
        assert isinstance(running.exception(60), futures.CancelledError)
        assert wait_until(waiting.cancelled, 60)
        running = executor.submit(create_gate())
        assert wait_until(running.running, 60)
        shutil.move("results", "moved")
        assert "no longer in" in str(running.exception(60))


def test_bad_settings_are_rejected_before_any_call():
    with pytest.raises(hpcnb.Error, match="walltime"):
        hpcnb.Executor(waltime=1)
    with pytest.raises(hpcnb.Error, match="nodes=2 needs a cluster"):
        hpcnb.Executor(nodes=2)
    with pytest.raises(hpcnb.Error, match="max_workers sets pack and slots"):
        hpcnb.Executor(2, slots=3)
    assert not os.path.exists("results")


def test_iter_completed_yields_each_run_once_as_it_ends():
    runs = hpcnb.parse_runlist(
        "1 slow until [ -e ../../open ]; do sleep 0.02; done\n"
        "1 broken false\n1 child true\nafter child broken\n1 unsubmitted true\n"
    )
    hpcnb.submit(runs[:3], quiet=True, slots=2)
    rows = hpcnb.iter_completed(runs)
    ended = [next(rows), next(rows)]
    assert [(row.name, row["state"]) for row in ended] == [
        ("broken_1", "failed"),
        ("child_1", "blocked"),
    ]
    with pytest.raises(TimeoutError, match="1 of the runs"):
        list(hpcnb.iter_completed("results", timeout=0.1))
    Path("open").touch()
    assert [(row.name, row["state"]) for row in rows] == [
        ("slow_1", "done"),
        ("unsubmitted_1", "new"),
    ]
    assert [row.name for row in hpcnb.iter_completed("results")] == [
        "broken_1",
        "slow_1",
        "child_1",
    ]
    with pytest.raises(hpcnb.Error, match="nothing has been submitted"):
        hpcnb.iter_completed("elsewhere")


def test_calls_keep_the_callers_shared_memory_and_receive_its_argv():
    def read_byte(name):
        memory = shared_memory.SharedMemory(name)
        value = memory.buf[0]
        memory.close()
        return value, sys.argv

    memory = shared_memory.SharedMemory(create=True, size=1)
    memory.buf[0] = 7
    with hpcnb.Executor(1) as executor:
        assert list(executor.map(read_byte, [memory.name] * 3)) == [(7, sys.argv)] * 3
    memory.close()
    memory.unlink()


def test_terminate_workers_cancels_running_calls():
    with hpcnb.Executor(1) as executor:
        running, waiting = (executor.submit(time.sleep, 600) for _ in range(2))
        wait_until(running.running, 60)
        executor.terminate_workers()
    assert waiting.cancelled()
    assert set(hpcnb.status(executor.dest_dir)["state"]) == {"cancelled"}
