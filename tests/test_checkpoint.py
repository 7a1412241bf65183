"""Saving and loading state with `hpcnb.checkpoint`."""

import os

import pytest

from hpcnb import checkpoint
from programs import CHECKPOINT_DIRECTORY

pytestmark = pytest.mark.usefixtures("working_directory")


def test_failed_save_keeps_the_previous_checkpoints(monkeypatch):
    checkpoint.save("first")
    checkpoint.save("second")
    with monkeypatch.context() as full_disk_patch:
        full_disk_patch.setattr(
            os, "fsync", lambda _: os.write(os.open("/dev/full", os.O_WRONLY), b"x")
        )
        with pytest.raises(OSError):
            checkpoint.save("third")
    assert (
        sorted(os.listdir(CHECKPOINT_DIRECTORY)) == ["state.1", "state.2"]
        and checkpoint.load() == "second"
    )


def test_corrupt_checkpoint_falls_back_and_never_evicts_the_valid_one():
    checkpoint.save("first")
    checkpoint.save("second")
    (CHECKPOINT_DIRECTORY / "state.2").write_bytes(
        (CHECKPOINT_DIRECTORY / "state.2").read_bytes()[:-1]
    )
    assert checkpoint.load() == "first"
    checkpoint.save("third")
    (CHECKPOINT_DIRECTORY / "state.2").write_bytes(b"")
    assert checkpoint.load() == "first"
