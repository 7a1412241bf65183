"""How the time of building and submitting an experiment grows with ten times the input.

usage: bench_scaling.py [SHAPE...]

All runs wait for one run that sleeps, so nothing else executes while they are timed.
"""

import os
import sys
import tempfile

import pandas as pd
from peers import measure_seconds

import hpcnb


def format_numbers(count):
    return " ".join(map(str, range(count)))


def build_glob_dependency(size):
    text = f"vary x {format_numbers(size)}\n1 a_$x true\n1 b_$x true\nafter b_* a_*"
    return hpcnb.parse_runlist(text)


def build_same_seed_dependency(size):
    text = f"vary x {format_numbers(size)}\n1 a_$x true\n1 b_$x true\nafter b_* a_*[seed]"
    return hpcnb.parse_runlist(text)


def build_lines_with_one_child(size):
    lines = [f"after b a_{seed}" for seed in range(size)]
    return hpcnb.parse_runlist("\n".join([f"0..{size} a true", "1 b true", *lines]))


def build_chain(size):
    lines = [f"1 r{index} true\nafter r{index} r{index - 1}_1" for index in range(1, size)]
    return hpcnb.parse_runlist("\n".join(["1 r0 true", *lines]))


def build_lines_with_many_seeds(size):
    lines = [f"1 b{seed} true\nafter b{seed} a_{seed}" for seed in range(size)]
    return hpcnb.parse_runlist("\n".join([f"0..{size} a true", *lines]))


def build_wide_frame(size):
    columns = {f"p{index}": index + 0.5 for index in range(size)}
    return pd.DataFrame({"name": "a", "seed": range(10), "command": "true", **columns})


def build_wide_sweep(size):
    return hpcnb.sweep("a", "true", range(10), **{f"p{index}": [index] for index in range(size)})


def build_wide_runlist(size):
    pairs = " ".join(f"p{index}={index}" for index in range(size))
    return hpcnb.parse_runlist(f"1..10 a true\nwith a {pairs}")


SHAPES = {
    "glob": (build_glob_dependency, 1000),
    "same-seed": (build_same_seed_dependency, 1000),
    "one-child": (build_lines_with_one_child, 2000),
    "chain": (build_chain, 2000),
    "many-seeds": (build_lines_with_many_seeds, 2000),
    "wide-frame": (build_wide_frame, 4000),
    "wide-sweep": (build_wide_sweep, 4000),
    "wide-runlist": (build_wide_runlist, 4000),
}


def measure_operations(build_experiment, size):
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        seconds = {"build": measure_seconds(lambda: build_experiment(size))}
        runs = build_experiment(size)
        terms = runs["after"].fillna("") if "after" in runs.columns else ""
        runs = pd.concat([hpcnb.sweep("gate", "sleep 600", 0), runs.assign(after=terms + " gate")])
        try:
            for name, operation in {
                "submit": lambda: hpcnb.submit(runs, "local", quiet=True),
                "status": lambda: hpcnb.status(runs),
                "submit again": lambda: hpcnb.submit(runs, "local", quiet=True),
                "update_runs": lambda: hpcnb.update_runs(runs, quiet=True),
            }.items():
                seconds[name] = measure_seconds(operation)
        finally:
            hpcnb.wait(hpcnb.cancel("results"))
            os.chdir("/")
    return seconds


if __name__ == "__main__":
    measure_operations(build_chain, 10)  # imports
    for shape in sys.argv[1:] or SHAPES:
        build_experiment, size = SHAPES[shape]
        small, large = (measure_operations(build_experiment, count) for count in (size // 10, size))
        results = (f"{key} {large[key]:.2f} s ({large[key] / small[key]:.0f}x)" for key in large)
        print(f"{shape}, {size:,}: {', '.join(results)}", flush=True)
