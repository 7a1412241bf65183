"""The service's entry point, which routes each request to its handler."""

from typing import Any, cast

from msgspec.structs import replace

from hpcnb.errors import Error
from hpcnb.ledger.paths import LEDGER_DIRECTORY
from hpcnb.service import replies, requests
from hpcnb.service.requests import Request
from hpcnb.system.client_cache import refresh_parent, refresh_path
lazy from hpcnb.results.collection import collect_tables
lazy from hpcnb.results.logs import read_logs
lazy from hpcnb.service import (
    debugging,
    executor_calls,
    maintenance,
    monitoring,
    provenance,
    removal,
    resubmit,
    resubmit_selection,
    run_control,
    search_submission,
    staleness,
    submit,
    trials,
    update,
)
lazy from hpcnb.system.files import read_tail


def handle_request[ReplyType](request: Request[ReplyType]) -> ReplyType:
    dest_dir = getattr(request, "dest_dir", "")
    try:
        if dest_dir:
            refresh_parent(dest_dir)
            refresh_path(dest_dir, f"{LEDGER_DIRECTORY}/format")
        return cast("ReplyType", _route_request(request))
    except OSError as error:
        if not (error.errno and (path := error.filename or dest_dir)):
            raise
        raise Error(f"cannot read or write {path}: {error.strerror}") from error


def _route_request(request: Request[Any]) -> object:
    if isinstance(request, requests.Submit | requests.Resubmit | requests.Update):
        batch = trials.complete_trial_rows(request.dest_dir, request.batch)
        request = replace(request, batch=batch)
    match request:
        case requests.ReadDefinitions(dest_dir, discover):
            return monitoring.read_definitions(dest_dir, discover)
        case requests.ReadStatus(dest_dir, may_submit, waits_for_lock):
            return monitoring.read_status(dest_dir, may_submit, waits_for_lock)
        case requests.PollRuns(dest_dir):
            return monitoring.poll_runs(dest_dir)
        case requests.PollChanges(dest_dir, cursor, may_submit):
            return monitoring.poll_changes(dest_dir, cursor, may_submit)
        case requests.SubmitCalls():
            return executor_calls.submit_calls(request)
        case requests.CancelUnstarted(dest_dir, runs):
            return executor_calls.cancel_unstarted_runs(dest_dir, runs)
        case requests.ReadCallOutcomes(dest_dir, runs):
            return executor_calls.read_call_outcomes(dest_dir, runs)
        case requests.AwaitJobExit(job_ids_by_backend):
            return monitoring.await_job_exit(job_ids_by_backend)
        case requests.ReadRecordedStatus(dest_dir):
            return monitoring.read_recorded_status(dest_dir)
        case requests.ReadFormat(dest_dir):
            return monitoring.read_format(dest_dir)
        case requests.FindOutdatedRuns(dest_dir, rows):
            return staleness.find_outdated_runs(dest_dir, rows)
        case requests.Update():
            return update.update_runs(request)
        case requests.Remove(dest_dir, runs):
            return removal.remove_runs(dest_dir, runs)
        case requests.Rename():
            return removal.rename_runs(request)
        case requests.ReadProvenance(dest_dir, runs):
            return provenance.read_provenance(dest_dir, runs)
        case requests.ReadRunVersions(dest_dir, runs):
            return provenance.number_versions(dest_dir, runs)
        case requests.Submit():
            return submit.submit_runs(request)
        case requests.SubmitSearch():
            return search_submission.submit_search(request)
        case requests.ReadSearches(dest_dir):
            return trials.read_searches(dest_dir)
        case requests.StartDebugRun():
            return debugging.start_debug_run(request)
        case requests.Resubmit():
            return resubmit.resubmit_runs(request)
        case requests.FindResubmitCandidates():
            return resubmit_selection.find_candidates(request)
        case requests.Cancel(dest_dir, runs):
            return run_control.cancel_runs(dest_dir, runs)
        case requests.Accept(dest_dir, runs, rows):
            return run_control.accept_runs(dest_dir, runs, rows)
        case requests.AddDependency(dest_dir, parent, child):
            return run_control.add_dependency(dest_dir, parent, child)
        case requests.CleanUp(dest_dir):
            return maintenance.remove_job_files(dest_dir)
        case requests.RestoreBackups(dest_dir):
            return maintenance.restore_backups(dest_dir)
        case requests.ReadLogs(run_directories, line_count):
            return replies.Logs(*read_logs(run_directories, line_count))
        case requests.ReadLogTail(path, byte_count):
            return replies.LogTail(read_tail(path, byte_count))
        case requests.ReadHistories(dest_dir, runs):
            return monitoring.read_run_histories(dest_dir, runs)
        case requests.ListCheckpoints(run_directory):
            return monitoring.describe_checkpoints(run_directory)
        case requests.Collect(run_directories, file_pattern, substituted_patterns, reader_options):
            return collect_tables(
                run_directories, file_pattern, substituted_patterns, reader_options
            )
        case requests.ReadVersion(dest_dir):
            return monitoring.read_version(dest_dir)
        case requests.ReadNameGraph(dest_dir):
            return monitoring.read_name_graph(dest_dir)
        case requests.DescribeSite(dest_dir):
            return monitoring.describe_site(dest_dir)
    raise TypeError(f"{type(request).__name__} has no handler")
