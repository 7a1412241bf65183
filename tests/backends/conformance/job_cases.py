"""Single-job behaviour that every backend must have."""

import datetime
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

from backends.conformance.runner import SPECIAL_TEXT, assert_equal, wait_until
from hpcnb import Error, Job, JobDescription


def run_shell_job(script, *arguments, **fields):
    shell_arguments = ["-c", script, "sh", *arguments]
    return Job(JobDescription(executable="sh", arguments=shell_arguments, **fields)).run()


def check_arguments_environment_streams_and_exit_codes(site):
    directive_text = "two\r\n#$ -q no\n#PBS -q no\n#CONDOR queue 9\n#SBATCH -p no"
    Path(f"in {SPECIAL_TEXT}".replace("/", "")).write_text("input")
    Path("program").write_text(
        '#!/bin/sh\necho "$HPCNB_INDEX" > "made$HPCNB_INDEX"\nexit $HPCNB_INDEX'
    )
    Path("program").chmod(0o755)
    streams = {name: f"{name[:3]} {SPECIAL_TEXT}" for name in ("output", "error")} | {
        "input": f"in {SPECIAL_TEXT}"
    }
    script = 'printf "%s|" "$@" "$X"; cat; echo complaint >&2'
    successful_job = run_shell_job(
        script,
        SPECIAL_TEXT,
        "",
        directive_text,
        environment={"X": SPECIAL_TEXT + directive_text},
        **streams,
    )
    array_job = Job(JobDescription(executable="./program", count=2, name="2nd"))
    assert_equal(array_job.state, "New")
    array_job.run()
    missing_program_job = Job(JobDescription(executable="no-such-program")).run()
    assert_equal((successful_job.wait(), successful_job.exit_code), ("Done", 0))
    assert_equal(
        Path(streams["output"]).read_bytes().decode(),
        f"{SPECIAL_TEXT}||{directive_text}|{SPECIAL_TEXT}{directive_text}|input",
    )
    assert_equal(Path(streams["error"]).read_text(), "complaint\n")
    assert_equal((array_job.wait(), array_job.exit_code), ("Failed", 1))
    assert_equal([Path(f"made{index}").read_text() for index in (0, 1)], ["0\n", "1\n"])
    assert_equal((missing_program_job.wait(), missing_program_job.exit_code), ("Failed", 127))
    assert "no-such-program" in Path(missing_program_job.output).read_text()


def check_files_and_directories_are_transferred_and_renamed(site):
    Path("tree/deep").mkdir(parents=True)
    Path("tree/deep/leaf").write_text("leaf")
    Path(SPECIAL_TEXT).write_text("file")
    Path("existing").write_text("kept")
    script = 'mkdir -p made/below; cat "to/$1" copy/deep/leaf > made/below/both; echo 1 > one'
    transfers = [
        f"{SPECIAL_TEXT} > to/a,b",
        "tree > copy",
        f"back/{SPECIAL_TEXT} < made",
        "uno<one",
    ]
    job = run_shell_job(script, "a,b", file_transfer=transfers)
    missing_output_job = run_shell_job("true", file_transfer=["existing < never"])
    assert_equal(job.wait(), "Done")
    assert_equal(Path(f"back/{SPECIAL_TEXT}/below/both").read_text(), "fileleaf")
    assert_equal(Path("uno").read_text(), "1\n")
    assert not {"copy", "made", "one", "to"} & set(os.listdir())
    assert_equal((missing_output_job.wait(), Path("existing").read_text()), ("Failed", "kept"))


def check_suspend_resume_cancel_and_attach(site):
    start_time = datetime.datetime.now() + datetime.timedelta(seconds=5)
    delayed_job = run_shell_job("date +%s", start_time=start_time, output="when")
    job = run_shell_job("while sleep 0.1; do echo tick; done", output="ticks")
    if site.stages_files:
        wait_until(
            lambda: any(
                status.state == "running" and status.id in job.id for status in site.list_jobs()
            )
        )
    else:
        wait_until(lambda: Path("ticks").exists() and Path("ticks").read_text())
    job.suspend()
    assert_equal(job.wait(), "Suspended")
    if not site.stages_files:

        def is_output_unchanged():
            initial_output = Path("ticks").read_text()
            time.sleep(1)
            return Path("ticks").read_text() == initial_output

        wait_until(is_output_unchanged)
    suspended_output = Path("ticks").read_text() if not site.stages_files else ""
    program = "import sys, hpcnb; j = hpcnb.Job.attach(sys.argv[1]); print(j.state); j.resume()"
    assert_equal(
        subprocess.check_output([sys.executable, "-c", program, job.id], text=True), "Suspended\n"
    )
    assert_equal(job.state, "Running")
    wait_until(lambda: site.stages_files or Path("ticks").read_text() != suspended_output)
    job.cancel()
    assert_equal((job.wait(), Job.attach(job.id).state), ("Canceled", "Canceled"))
    assert_equal(delayed_job.wait(), "Done")
    assert int(Path("when").read_text()) >= int(start_time.timestamp())


def check_requirements_and_walltime_are_honoured_or_rejected(site):
    overrunning_job = None
    if site.name != "slurm":  # Slurm takes minutes to enforce a time limit
        overrunning_job = run_shell_job("sleep 300", walltime=2 / 3600)
    host = "n2" if site.name == "slurm" else platform.node()
    if (
        site.name in ("local", "slurm")
        or site.name.startswith("condor")
        or os.environ.get("ONE_HOST")
    ):
        requirements = {"candidate_hosts": [host], "operating_system": platform.system().upper()}
        if "architecture" in site.backend.supports:
            requirements["architecture"] = {"aarch64": "arm"}.get(platform.machine(), "x86")
        job = run_shell_job('echo "${SLURMD_NODENAME:-$(uname -n)}"', output="host", **requirements)
        assert_equal((job.wait(), Path("host").read_text()), ("Done", f"{host}\n"))
    try:
        unsatisfiable_job = run_shell_job("true", architecture="sparc")
    except Error as error:
        assert "architecture" in str(error)
    else:
        assert_equal(unsatisfiable_job.wait(3), "Running")
        unsatisfiable_job.cancel()
    if overrunning_job:
        assert_equal(overrunning_job.wait(200), "Failed")
