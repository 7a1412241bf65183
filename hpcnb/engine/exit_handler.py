"""An engine's work in a separate process: `exit_handler DEST_DIR JOB died|advance|periodic`."""

import signal
import sys

from hpcnb.control.advance import advance_from_job, advance_periodically
from hpcnb.control.strategies import get_strategy
from hpcnb.ledger.manifest import read_manifest
from hpcnb.ledger.paths import get_job_tag, get_ledger_path
from hpcnb.system.files import retry_transient_errors
lazy from hpcnb.ledger.journal import Journal
lazy from hpcnb.ledger.records import JobEnded
lazy from hpcnb.system.processes import kill_owned_processes


def handle_event(dest_dir: str, job: str, event: str) -> None:
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.SIG_DFL)
    if event == "died":
        kill_owned_processes(f"{job}/")  # otherwise its runs would continue beside their restarts
    if manifest := read_manifest(dest_dir, get_job_tag(job)):
        if event == "periodic":
            retry_transient_errors(advance_periodically, dest_dir)
        elif event == "advance" or not get_strategy(manifest.backend_name).has_watchdog:
            retry_transient_errors(advance_from_job, dest_dir, job, manifest)
        if manifest.submission.kind == "watchdog":  # its engine was killed
            journal = Journal(get_ledger_path(dest_dir, "journals", job))
            retry_transient_errors(journal.append_records, [JobEnded(job)])


if __name__ == "__main__":
    handle_event(*sys.argv[1:])
