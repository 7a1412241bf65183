"""Searches on real Slurm, beyond the conformance case: packs, and jobs that are killed."""

import os
import subprocess
from pathlib import Path

lazy import optuna

import hpcnb
from support import wait_until


def test_a_pack_samples_and_prunes_its_own_trials(slurm):
    def compute_loss(x, seed):
        hpcnb.report_metric(0, seed)
        return {"loss": x, "job": os.environ["SLURM_JOB_ID"]}

    pruner = optuna.pruners.ThresholdPruner(upper=3.5)
    options = {"pruner": pruner, "pack": 1, "slots": 2}
    hpcnb.submit_search("s", compute_loss, {"x": (0.0, 1.0)}, 6, 2, "loss", **options)
    wait_until(lambda: len(list(Path("results").glob("s_*/result.pkl"))) == 6)
    results = hpcnb.collect(hpcnb.wait("results", 60))
    assert results["pruned"].tolist() == [False] * 4 + [True] * 2
    assert results["job"].nunique() == 1


def test_a_trial_whose_job_is_cancelled_outside_hpcnb_frees_its_slot(slurm):
    command = "[ $seed != 0 ] || sleep 300; echo $x"
    runs = hpcnb.submit_search("s", command, {"x": (0.0, 1.0)}, 2, 1)
    wait_until(lambda: hpcnb.status(runs)["state"]["s_0"] == "running")
    subprocess.run(["scancel", hpcnb.status(runs)["job_id"]["s_0"]], check=True)
    wait_until(Path("results/s_1/.hpcnb-trial").exists)
    study = hpcnb.load_study(hpcnb.wait(runs, 60))
    assert [trial.state.name for trial in study.trials] == ["FAIL", "COMPLETE"]
