"""Searches: their best values against plain Optuna's, and how busy their slots are.

Plain Optuna has the same seeded TPE sampler and as many trials in progress, which it finishes in
order. hpcnb's finish in any order, so single seeds differ unless --max-parallel is 1, and the two
samples of best values are compared with a Mann-Whitney test.

A slot is busy while the objective itself executes. The start of the engine and of each process
counts as idle, and so does all the time in `submit_search`.
"""

import argparse
import math
import statistics
import tempfile
import time
from collections import deque

import optuna
from scipy.stats import mannwhitneyu

import hpcnb

# Each function's expression, which is valid in Python and, with ^ for **, in awk; and its space.
FUNCTIONS = {
    "Branin": (
        "(y - 0.12918450914398066 * x**2 + 1.5915494309189535 * x - 6)**2"
        " + 9.602112642270262 * cos(x) + 10",
        {"x": (-5.0, 10.0), "y": (0.0, 15.0)},
    ),
    "Rosenbrock": ("100 * (y - x**2)**2 + (1 - x)**2", {"x": (-2.0, 2.0), "y": (-2.0, 2.0)}),
    "Rastrigin": (
        "20 + x**2 + y**2 - 10 * cos(6.283185307179586 * x) - 10 * cos(6.283185307179586 * y)",
        {"x": (-5.12, 5.12), "y": (-5.12, 5.12)},
    ),
}


def run_plain_optuna(expression, space, seed, options):
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    distributions = {
        name: optuna.distributions.FloatDistribution(*ends) for name, ends in space.items()
    }
    running_trials = deque()
    for number in range(options.trial_count + options.max_parallel):
        if number >= options.max_parallel:
            trial = running_trials.popleft()
            study.tell(trial, eval(expression, {"cos": math.cos}, trial.params))
        if number < options.trial_count:
            running_trials.append(study.ask(distributions))
    return study.best_value


def run_hpcnb(expression, space, options, dest_dir):
    program = f'BEGIN {{ printf "%.17g\\n", {expression.replace("**", "^")} }}'
    for seed in range(options.seed_count):
        hpcnb.submit_search(
            f"seed{seed}", f"awk -v x=$x -v y=$y '{program}'", space, options.trial_count,
            options.max_parallel, sampler=optuna.samplers.TPESampler(seed=seed), quiet=True,
            dest_dir=dest_dir, backend=options.backend, slots=options.max_parallel,
            pack=options.pack,
        )  # fmt: skip
    runs = hpcnb.wait(dest_dir)
    assert (runs["state"] == "done").all(), runs["reason"].unique()
    return hpcnb.collect(runs).groupby("name", sort=False)["value"].min().tolist()


def format_quartiles(values):
    lower, median, upper = statistics.quantiles(values, method="inclusive")
    return f"{median:.3g} ({lower:.3g} to {upper:.3g})"


def compare_best_values(options, directory):
    print(
        f"best value of {options.trial_count} trials, {options.max_parallel} at once: "
        f"median (quartiles) of {options.seed_count} seeds"
    )
    for name, (expression, space) in FUNCTIONS.items():
        start_time = time.monotonic()
        values = run_hpcnb(expression, space, options, f"{directory}/{name}")
        seconds = time.monotonic() - start_time
        expected_values = [
            run_plain_optuna(expression, space, seed, options) for seed in range(options.seed_count)
        ]
        equal_count = sum(map(math.isclose, values, expected_values, strict=True))
        print(
            f"  {name:11} hpcnb {format_quartiles(values):26} "
            f"Optuna {format_quartiles(expected_values):26} "
            f"p = {mannwhitneyu(values, expected_values).pvalue:.2f}, "
            f"{equal_count} equal, hpcnb took {seconds:.0f} s"
        )


def measure_utilization(options, directory):
    trial_seconds, trial_count = options.trial_seconds, options.max_parallel * options.round_count

    def sleep_and_report(x):
        for step in range(5):
            time.sleep(trial_seconds / 5)
            hpcnb.report_metric(step, 0)
        return x

    print(f"{trial_count} trials of {trial_seconds:g} s in {options.max_parallel} slots")
    cases = {
        "command": (f"sleep {trial_seconds}; echo $x", None),
        "function, with a pruner": (sleep_and_report, optuna.pruners.MedianPruner()),
    }
    for index, (label, (command, pruner)) in enumerate(cases.items()):
        start_time = time.time()
        runs = hpcnb.submit_search(
            "sleep", command, {"x": (0.0, 1.0)}, trial_count, options.max_parallel, pruner=pruner,
            quiet=True, dest_dir=f"{directory}/sleep{index}", backend=options.backend,
            slots=options.max_parallel, pack=options.pack,
        )  # fmt: skip
        runs = hpcnb.wait(runs)
        assert (runs["state"] == "done").all() and not runs["reason"].any()
        seconds = runs["ended"].max().timestamp() - start_time
        print(f"  {label:24} {trial_seconds * options.round_count / seconds:.1%} busy")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed-count", type=int, default=20, help="0 skips the best values")
    parser.add_argument("--trial-count", type=int, default=50)
    parser.add_argument("--max-parallel", type=int, default=4)
    parser.add_argument("--round-count", type=int, default=8, help="trials a slot; 0 skips them")
    parser.add_argument("--trial-seconds", type=float, default=5)
    parser.add_argument("--backend", default="local")
    parser.add_argument("--pack", type=int, default=0)
    options = parser.parse_args()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    with tempfile.TemporaryDirectory() as directory:
        if options.seed_count:
            compare_best_values(options, directory)
        if options.round_count:
            measure_utilization(options, directory)


if __name__ == "__main__":
    main()
