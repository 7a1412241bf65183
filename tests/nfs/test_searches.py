"""A search on a real NFS export, whose trials two clients sample and read."""

import pytest

pytestmark = pytest.mark.xdist_group("nfs")


def test_another_client_continues_a_search_with_the_samplers_state(run_on_guest):
    def run_trials(guest, trial_count):
        return run_on_guest(
            guest,
            "import optuna; sampler = optuna.samplers.RandomSampler(1)",
            f"arguments = 's', 'echo $x', dict(x=(0.0, 1.0)), {trial_count}, 1",
            "runs = hpcnb.wait(hpcnb.submit_search(*arguments, sampler=sampler), 100)",
            "study = optuna.create_study(sampler=sampler)",
            "expected = [study.ask().suggest_float('x', 0, 1) for _ in range(len(runs))]",
            "result = [trial.value for trial in hpcnb.load_study(runs).trials], expected",
        )

    for guest, trial_count in (("client1", 1), ("client2", 2), ("client1", 3)):
        values, expected_values = run_trials(guest, trial_count)
        assert values == expected_values and len(values) == trial_count
