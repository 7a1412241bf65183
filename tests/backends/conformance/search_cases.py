"""Searches, which every backend must advance with no client."""

import optuna

import hpcnb
from backends.conformance.runner import assert_equal

SEARCH_SPACE = {"x": (0.0, 1.0)}


def check_search_continues_without_a_client(site):
    pruner = optuna.pruners.ThresholdPruner(upper=1.5)
    command = "[ $seed != 0 ] || exit 4; echo loss=$x"
    expected_states = ["FAIL", "COMPLETE", "PRUNED"]
    if site.stages_files:
        try:
            hpcnb.submit_search("s", command, SEARCH_SPACE, 3, 2, pruner=pruner)
        except hpcnb.Error as error:
            assert "a pruner needs hpcnb and dest_dir on the nodes" in str(error), error
        pruner, expected_states[2] = None, "COMPLETE"
    else:
        command += "; python -m hpcnb report-metric 0 $seed"
    hpcnb.submit_search("s", command, SEARCH_SPACE, 3, 2, "loss", pruner=pruner)
    site.wait_until_idle()
    study = hpcnb.load_study("results")
    assert_equal([trial.state.name for trial in study.trials], expected_states)
    assert_equal(study.trials[1].value, hpcnb.status("results")["x"]["s_1"])
