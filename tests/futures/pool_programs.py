"""Programs written for `concurrent.futures`. It prints what they observe with one executor class.

usage: pool_programs.py process|fresh|reuse
"""

import asyncio
import dataclasses
import functools
import itertools
import json
import os
import sys
import threading
import time
from concurrent import futures
from pathlib import Path

connection = None
STATE = {}


@dataclasses.dataclass
class Scaler:
    factor: int

    def scale_value(self, value):
        return Scaler(self.factor * value)


class SolverError(ValueError):
    pass


def echo_arguments(*args, **kwargs):
    return args, kwargs


def raise_error(message):
    raise SolverError(message, 7)


def wait_for_file(path):
    while not os.path.exists(path):
        time.sleep(0.01)
    return path


def open_connection(name):
    global connection
    connection = STATE["name"] = name


def read_connection(_):
    return connection, STATE


def get_interval(_):
    start_time = time.time()
    time.sleep(0.1)
    return start_time, time.time()


def describe_error(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except BaseException as error:
        return type(error).__name__
    return "no error"


def observe_callables(executor_class):
    Path("input.txt").write_text("relative")
    with executor_class(2) as executor:
        pending = [
            executor.submit(echo_arguments, 1.0, None, {2}, seed=b"s", name=(1,), fn=2**70),
            executor.submit(pow, 2, 5),
            executor.submit(functools.partial(divmod, 7), 2),
            executor.submit(Scaler(2).scale_value, 3),
            executor.submit(Path("input.txt").read_text),
        ]
    assert pending[3].result() == Scaler(6)
    return [future.result() for future in pending], describe_error(executor.submit, abs, 1)


def observe_errors(executor_class):
    with executor_class(2) as executor:
        pending = [
            executor.submit(raise_error, "diverged"),
            executor.submit(sys.exit, 3),
            executor.submit(abs, threading.Lock()),
            executor.submit(threading.Lock),
            executor.submit(open, "absent.txt"),
        ]
    error = pending[0].exception()
    assert type(error) is SolverError
    with executor_class(1) as executor:
        crash = describe_error(executor.submit(os._exit, 1).result)
    with executor_class(1, initializer=raise_error, initargs=("initializer",)) as executor:
        broken = describe_error(executor.submit(abs, 1).result)
    return (
        [repr(future.exception()) for future in pending],
        pending[4].exception().filename,
        "raise SolverError(message, 7)" in str(error.__cause__),
        crash,
        broken,
        describe_error(executor_class, 0),
        describe_error(executor_class, initializer=1),
    )


def observe_map(executor_class):
    with executor_class(2) as executor:
        chunked = executor.map(pow, range(7), itertools.repeat(2), chunksize=3)
        counter = itertools.count()
        buffered = executor.map(abs, counter, buffersize=2)
        failing = executor.map(int, ["1", "x"])
        observations = [list(chunked), next(buffered), next(buffered), next(counter)]
        observations += [next(failing), describe_error(next, failing), list(executor.map(abs, []))]
        observations.append(describe_error(next, executor.map(wait_for_file, ["map"], timeout=0.1)))
        Path("map").touch()
        observations += [
            describe_error(executor.map, abs, [1], **{name: 0})
            for name in ("chunksize", "buffersize")
        ]
    return observations


def observe_cancel(executor_class):
    executor, events = executor_class(1), []
    gate = executor.submit(wait_for_file, "cancel")
    while not gate.running():
        time.sleep(0.01)
    pending = [executor.submit(os.mkdir, f"directory{index}") for index in range(6)]
    for future in (gate, pending[-1]):
        future.add_done_callback(lambda future: events.append(future.cancelled()))
    time.sleep(0.2)
    observations = [gate.cancel(), pending[-1].cancel(), pending[-1].cancel()]
    observations += [describe_error(pending[-1].result), describe_error(gate.result, 0.01)]
    threading.Timer(0.3, Path("cancel").touch).start()
    executor.shutdown(cancel_futures=True)
    has_run = [os.path.exists(f"directory{index}") for index in (4, 5)]
    return observations, gate.result(), pending[4].cancelled(), has_run, events


def observe_waiting(executor_class):
    async def gather_values(executor):
        run_in_executor = asyncio.get_running_loop().run_in_executor
        return await asyncio.gather(*(run_in_executor(executor, abs, -n) for n in range(2)))

    with executor_class(2) as executor:
        slow, failing = executor.submit(wait_for_file, "wait"), executor.submit(raise_error, "x")
        done, not_done = futures.wait([slow, failing], return_when=futures.FIRST_EXCEPTION)
        completed = futures.as_completed([slow, failing])
        observations = [done == {failing}, not_done == {slow}, next(completed) is failing]
        Path("wait").touch()
        return observations, next(completed) is slow, asyncio.run(gather_values(executor))


def observe_workers(executor_class):
    with executor_class(1, initializer=open_connection, initargs=("db",)) as executor:
        connections = list(executor.map(read_connection, range(2)))
        intervals = sorted(executor.map(get_interval, range(3)))
    return connections, [end <= start for (_, end), (start, _) in itertools.pairwise(intervals)]


def print_observations(executor_class):
    programs = {name: item for name, item in globals().items() if name.startswith("observe_")}
    print(json.dumps({name: repr(program(executor_class)) for name, program in programs.items()}))
    # The interpreter's exit waits for this call, and runs its callback.
    future = executor_class(1).submit(abs, -5)
    future.add_done_callback(lambda future: print(future.result()))


if __name__ == "__main__":
    if sys.argv[1] == "process":
        print_observations(futures.ProcessPoolExecutor)
    else:
        import hpcnb

        print_observations(functools.partial(hpcnb.Executor, reuse_workers=sys.argv[1] == "reuse"))
