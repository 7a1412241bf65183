"""Cases for backends whose watchdog is supplemented by a dependent one."""

import time

import hpcnb
from backends.conformance.runner import assert_equal
from programs import submit_from_subprocess

# By then the first watchdog has run, and its successor waits for more than two minutes.
KILL_DELAY_SECONDS = 45
KILL_COMMAND = f"[ $HPCNB_ATTEMPT = 2 ] || {{ sleep {KILL_DELAY_SECONDS}; kill -KILL $PPID; }}"


def check_last_job_restarts_before_the_delayed_watchdog(site):
    for name, seeds in (("job", "1"), ("array", "1..2")):
        start_time = time.time()
        submit_from_subprocess(f"{seeds} {name} {KILL_COMMAND}", "--set", "watchdog_seconds=240")
        site.wait_until_idle()
        status = hpcnb.status("results").query("name == @name")
        assert_equal((set(status["state"]), set(status["attempt"])), ({"done"}, {2}))
        assert status["started"].max().timestamp() < start_time + 120
