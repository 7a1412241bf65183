"""`container_image`, with the real Apptainer and a sandbox of this host's programs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hpcnb
from programs import (
    is_process_alive,
    read_run_log,
    submit_and_wait,
    update_and_wait,
    write_config_file,
    write_file,
)
from resource_programs import prepend_conda_program
from support import wait_until

PREFIX = "/opt/hpcnb-apptainer"
IMAGE_PROGRAMS = ("bash", "sh", "env", "cat", "sleep", "mkdir", "false")


@pytest.fixture(scope="module")
def sandbox_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("sandbox")
    for directory in ("usr/bin", "etc", "tmp", "var/tmp", "proc", "sys", "dev"):
        (root / directory).mkdir(parents=True)
    (root / "bin").symlink_to("usr/bin")
    programs = list(map(shutil.which, IMAGE_PROGRAMS))
    for program in programs:
        shutil.copy(program, root / "usr/bin")
    extensions = Path(os.__file__).with_name("lib-dynload").glob("*.so")
    listing = subprocess.check_output(["ldd", *programs, sys.executable, *extensions], text=True)
    for library in set(re.findall(r"(/\S+) \(0x", listing)):
        (root / library[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(library, root / library[1:])
    for name, text in {"passwd": "", "group": "", "image-version": "one\n"}.items():
        (root / "etc" / name).write_text(text)
    return root


@pytest.fixture(autouse=True)
def link_image(sandbox_directory, working_directory, monkeypatch):
    prepend_conda_program(monkeypatch, "apptainer", PREFIX)
    Path("image").symlink_to(sandbox_directory)


def run_in_image(command, **settings):
    return submit_and_wait(hpcnb.sweep("r", command, 0), container_image="image", **settings).iloc[
        0
    ]


def test_command_receives_its_files_parents_variables_and_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    write_config_file("table", "input\n")
    runs = hpcnb.parse_runlist("""
        0 parent echo parent > out
        0 child cat /etc/image-version table "$(cat "$HPCNB_PARENTS_FILE")/out"; \
                echo "$text" $CUDA_VISIBLE_DEVICES $FROM_SETUP
        after child parent
    """).assign(text="$(false) `a` 'b'")
    dest_dir = 'out, a:b "c"'
    status = submit_and_wait(
        runs, container_image="image", inputs="table", gpus=1, dest_dir=dest_dir,
        setup="export FROM_SETUP=$(awk 'BEGIN {print 7}')  # the image has no awk",
    )  # fmt: skip
    lines = read_run_log("child_0", dest_dir).splitlines()
    assert set(status["state"]) == {"done"}, lines
    assert lines[-4:] == ["one", "input", "parent", "$(false) `a` 'b' 4 7"]


def test_failed_step_is_reported_and_later_steps_run():
    row = run_in_image("echo first; false | cat; cat run.log > copy", scratch=True)
    assert row["state"] == "failed" and "false" in row["reason"]
    assert Path("results/r_0/copy").read_text() == "first\n"


def test_failed_setup_stops_the_run():
    assert run_in_image("echo > ran", setup="false")["state"] == "failed"
    assert not Path("results/r_0/ran").exists()


@pytest.mark.parametrize("mode", ["cooperative", "signal"])
def test_checkpoint_continues_in_a_new_container(mode):
    write_config_file(
        "program",
        """[ "$HPCNB_SEGMENT" = 1 ] || exec cat .hpcnb-checkpoint/state
        save() { mkdir .hpcnb-checkpoint; echo saved > .hpcnb-checkpoint/state; exit 85; }
        trap save USR1
        until [ ! "$HPCNB_SIGNAL" ] && [ -e "$HPCNB_STOP_FILE" ]; do sleep 0.05; done
        save""",
    )
    row = run_in_image("bash program; echo end", checkpoint=mode, walltime="3s")
    assert row["state"] == "done", row["reason"]
    assert read_run_log("r_0").split()[-2:] == ["saved", "end"]


@pytest.mark.parametrize("expected_state", ["timeout", "cancelled"])
def test_stopped_run_leaves_no_process(expected_state):
    runs = hpcnb.sweep("r", "sleep 100 & echo $! > pid; sleep 100", 0)
    hpcnb.submit(runs, container_image="image", walltime="2s" if expected_state == "timeout" else 1)
    pid_path = Path("results/r_0/pid")
    pid = int(wait_until(lambda: pid_path.exists() and pid_path.read_text()))
    if expected_state == "cancelled":
        hpcnb.cancel("results")
    assert hpcnb.wait("results", timeout=90)["state"].item() == expected_state
    wait_until(lambda: not is_process_alive(pid))


def test_function_runs_in_the_image():
    def read_image_version():
        return Path("/etc/image-version").read_text()

    row = run_in_image(read_image_version)
    assert row["state"] == "done", read_run_log("r_0")
    assert hpcnb.collect("results")["value"].item() == "one\n"


def test_changed_image_makes_the_run_stale(sandbox_directory):
    shutil.copytree(sandbox_directory, "own", symlinks=True)
    runs = hpcnb.sweep("r", "cat /etc/image-version", 0).assign(container_image="own")
    update_and_wait(runs)
    assert hpcnb.status(runs)["state"].item() == "done"
    assert "container_image" in hpcnb.get_provenance(runs)["sources"].item()

    write_file("own/etc/image-version", "second\n")
    row = hpcnb.status(runs).iloc[0]
    assert (row["state"], row["reason"]) == ("stale", "container_image own changed")
    assert update_and_wait(runs)["state"].item() == "done"
    assert read_run_log("r_0").strip() == "second"
    assert hpcnb.status(runs.assign(container_image="image"))["state"].item() == "stale"


@pytest.mark.skipif(not os.access("/dev/fuse", os.W_OK), reason="a SIF file needs /dev/fuse")
def test_sif_file_runs_and_is_compared_by_content(sandbox_directory):
    subprocess.run(["apptainer", "--quiet", "build", "a.sif", sandbox_directory], check=True)
    runs = hpcnb.sweep("r", "cat /etc/image-version", 0).assign(container_image="a.sif")
    status = submit_and_wait(runs)
    assert (status["state"].item(), read_run_log("r_0")) == ("done", "one\n"), status["reason"]
    Path("a.sif").touch()
    assert hpcnb.status(runs)["state"].item() == "done"
    write_file("a.sif", "another image")
    assert hpcnb.status(runs)["state"].item() == "stale"


@pytest.mark.parametrize(
    ("path", "expected_message"),
    [("absent.sif", "absent.sif does not exist"), ("docker://debian", "apptainer pull")],
)
def test_invalid_image_is_rejected(path, expected_message):
    with pytest.raises(hpcnb.Error, match=expected_message):
        hpcnb.submit(hpcnb.sweep("r", "true", 0), container_image=path)
