"""Mutual exclusion between processes: leases and claims."""

import os
import subprocess
import sys
import threading
import time

import pytest

from hpcnb.ledger import lease as leases
from hpcnb.ledger.claims import ClaimHolder, Claims
from hpcnb.ledger.lease import acquire_lease

INCREMENT_PROGRAM = """
import sys
from hpcnb.ledger.lease import acquire_lease
for _ in range(60):
    with acquire_lease(sys.argv[1] + "/lock", 60) as is_acquired:
        assert is_acquired
        count = int(open(sys.argv[1] + "/count").read())
        open(sys.argv[1] + "/count", "w").write(str(count + 1))
"""


def test_lease_serializes_processes(tmp_path):
    (tmp_path / "count").write_text("0")
    processes = [
        subprocess.Popen([sys.executable, "-c", INCREMENT_PROGRAM, tmp_path]) for _ in range(4)
    ]
    assert [process.wait() for process in processes] == [0] * 4
    assert (tmp_path / "count").read_text() == "240"


def test_lease_is_released_when_its_holder_dies(tmp_path):
    code = (
        "import os, sys; from hpcnb.ledger.lease import acquire_lease\n"
        "with acquire_lease(sys.argv[1], 0): os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 9
    with acquire_lease(str(tmp_path), 0) as is_acquired:
        assert is_acquired


def test_remote_lease_expires_by_the_file_server_clock(tmp_path, monkeypatch):
    (tmp_path / "7").write_text("elsewhere 1")
    now = time.time()
    monkeypatch.setattr(time, "time", lambda: now + 86_400)
    with acquire_lease(str(tmp_path), 0) as is_acquired:
        assert not is_acquired
    os.utime(tmp_path / "7", (now - leases.EXPIRY_SECONDS - 1,) * 2)
    with acquire_lease(str(tmp_path), 0) as is_acquired:
        assert is_acquired


def test_live_holder_renews_its_lease(tmp_path, monkeypatch):
    monkeypatch.setattr(leases, "EXPIRY_SECONDS", 1.5)
    with acquire_lease(str(tmp_path), 0), acquire_lease(str(tmp_path), 2.5) as is_acquired:
        assert not is_acquired


@pytest.mark.parametrize(
    ("owner", "name"), [(threading.Thread, "start"), (leases.files, "remove_if_exists")]
)
def test_interrupt_during_acquisition_releases_the_lease(tmp_path, monkeypatch, owner, name):
    function = getattr(owner, name)

    def call_and_interrupt(*arguments):
        function(*arguments)
        raise KeyboardInterrupt

    with acquire_lease(str(tmp_path), 0):
        assert leases.describe_holder(str(tmp_path)).startswith(f"process {os.getpid()} on ")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, name, call_and_interrupt)
        acquire_lease(str(tmp_path), 0).__enter__()
    with acquire_lease(str(tmp_path), 0) as is_acquired:
        assert is_acquired


def test_claim_is_exclusive_and_records_its_holder(tmp_path):
    (tmp_path / ".hpcnb/claims").mkdir(parents=True)
    first_claims = Claims(str(tmp_path), ClaimHolder("first"))
    second_claims = Claims(str(tmp_path), ClaimHolder("second"))
    assert first_claims.try_claim("run")
    assert not second_claims.try_claim("run")
    assert second_claims.fence_claim("run") == ClaimHolder("first")
