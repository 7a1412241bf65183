"""Every operation works when its request and reply pass through bytes to another process."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import hpcnb
from hpcnb import api
from hpcnb.api import transport
from hpcnb.errors import ChangedError
from hpcnb.service import codec, handlers, requests
from hpcnb.system.polling import wait_until


@pytest.fixture
def sent_request_types(working_directory, monkeypatch):
    """Send every request to a second process, and record the types that were sent."""
    request_types = set()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as server:

        def send_encoded_request(request):
            request_types.add(type(request))
            future = server.submit(codec.handle_encoded_request, codec.encode_request(request))
            return codec.decode_reply(future.result())

        with monkeypatch.context() as patch:
            patch.setattr(transport, "send_request", send_encoded_request)
            patch.delattr(handlers, "handle_request")
            yield request_types


def test_every_operation_works_through_the_codec(sent_request_types, capfd):
    runs = hpcnb.parse_runlist(
        "vary rate 0.5 2\n"
        "1 fit_$rate printf 'x\\n%s\\n' $rate >out_$seed.csv; echo fitted\n"
        "1 flaky [ $HPCNB_ATTEMPT = 2 ]\n"
        "1 broken false\n"
        "1 gate sleep 300\n"
        "1 report true\n"
        "after report gate\n"
    )
    hpcnb.submit(runs, dry_run=True)
    assert "Would submit 6 runs to local" in capfd.readouterr().out
    hpcnb.submit(runs, quiet=True, slots=3)
    assert list(hpcnb.add_dependency("results", "fit_*", "report").index) == ["report_1"]
    assert list(hpcnb.wait(runs[:4])["state"]) == ["done", "done", "failed", "failed"]
    assert list(hpcnb.cancel(runs[4:5])["state"]) == ["cancelled"]
    assert list(hpcnb.accept(runs.loc[["broken_1"]])["state"]) == ["done"]

    candidates = api.find_resubmit_candidates("results", runlist=runs)
    assert list(candidates.ledger_runs.index) == ["flaky_1", "gate_1", "report_1"]
    flaky = runs.loc[["flaky_1"]]
    hpcnb.resubmit(flaky, complete=lambda directory: directory.is_dir(), quiet=True)
    assert list(hpcnb.wait(flaky)["state"]) == ["done"]
    assert list(hpcnb.attempts("results", "flaky_1")["state"]) == ["failed", "done"]
    assert list(hpcnb.logs(runs[:2], attempt=1)["log"]) == ["fitted", "fitted"]
    table = hpcnb.collect(runs[:2], "out_$seed.csv", converters={"x": lambda text: float(text) * 2})
    assert table[["rate", "x"]].to_numpy().tolist() == [[0.5, 1], [2, 4]]

    changed = runs[:1].assign(command="true")
    assert list(hpcnb.status(changed)["state"]) == ["stale"]
    with pytest.raises(ChangedError, match="the command was"):
        hpcnb.submit(changed)

    offset = 10
    calls = hpcnb.sweep("sum", lambda seed, values: offset + sum(values), 1, values=[(1, 2)])
    assert list(hpcnb.collect(hpcnb.wait(hpcnb.submit(calls, quiet=True)))["value"]) == [13]

    assert hpcnb.debug_run(calls) == 13

    with hpcnb.Executor(1, dest_dir="calls") as executor:
        assert executor.submit(divmod, 7, 2).result() == (3, 1)
        sleeping = executor.submit(time.sleep, 1)
        waiting = executor.submit(abs, 1)
        assert wait_until(sleeping.running, 60) and waiting.cancel()
    trials = hpcnb.submit_search("s", "echo $x", {"x": [2]}, 1, 1, quiet=True, dest_dir="search")
    assert hpcnb.load_study(hpcnb.wait(trials)).best_value == 2

    monitor = api.ExperimentMonitor("results")
    assert ("gate", "report") in monitor.read_name_edges()
    assert monitor.read_version() == monitor.read_version()
    assert api.read_log_tail(str(Path("results/fit_2_1/run.log").absolute()), 4) == "ted\n"
    assert not api.list_checkpoints(str(Path("results/fit_2_1").absolute())).can_resume
    assert "FAIL" not in set(api.check_site(".", 60)["result"])
    assert capfd.readouterr().out == ""  # the service prints nothing, in either process

    assert list(hpcnb.update_runs(changed, dry_run=True)["action"])[:2] == ["rerun", "extra"]
    renamed = runs[:1].assign(name="renamed")
    assert list(hpcnb.rename_runs(runs[:1], renamed)["state"]) == ["done"]
    assert hpcnb.get_provenance(renamed)["decisions"].item().startswith("renamed from fit")
    assert "renamed_1" not in hpcnb.remove_runs(renamed).index
    table = transport.send_request(requests.ReadRecordedStatus(str(Path("results").absolute())))
    assert table.definitions.removed_indexes

    expected_status = hpcnb.advance("results")
    pd.testing.assert_frame_equal(hpcnb.cleanup("results"), expected_status)
    pd.testing.assert_frame_equal(hpcnb.restore_backups("results"), expected_status)
    request_types = {
        value
        for value in vars(requests).values()
        if isinstance(value, type) and issubclass(value, requests.Request)
    }
    assert sent_request_types == request_types - {requests.Request}
