import pandas as pd
import pytest

from hpcnb.cli.main import main

EXPECTED_HEADER = (
    "job_id,instance_id,group_id,submit_time_ms,mesos_start_time_ms,start_time_ms,end_time_ms,"
    "hostname,slave_id,status,reason,user,mem,cpus,job_name,requested_run_time,expected_run_time,"
    "requested_status"
)


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace").write_text(
        "job_id,user,submit_time_ms,run_time_ms,cpus\na,u,0,5000,1\nb,u,0,5000,1\noversized,u,0,1,9\n"
    )
    (tmp_path / "hosts").write_text(
        '[{"hostname": "h", "slave-id": "s", "resources": {"cpus": {"*": 1}, "mem": {"*": 9}}}]'
    )
    (tmp_path / "config").write_text("{:cycle-step-ms 1000}")
    file_options = (
        "--trace-file trace --host-file hosts --config-file config --out-trace-file out.csv"
    )
    return ["simulate", *file_options.split()]


def test_writes_cook_csv_and_step_flag_overrides_config(arguments, tmp_path, capsys):
    assert main([*arguments, "--cycle-step-ms", "10000", "--scorecard"]) == 0
    header, first_row, _ = (tmp_path / "out.csv").read_text().splitlines()
    assert header == EXPECTED_HEADER
    assert (
        first_row.split(",", 2)[2]
        == ",1,6,6,10001,h,s,:instance.status/success,,u,0.0,1.0,,5000,,finished"
    )
    output = capsys.readouterr()
    assert "1 never ran (larger than every host): oversized" in output.err
    assert "utilisation" in output.out


def test_no_drain_stops_one_cycle_after_last_submission(arguments, capsys):
    assert main([*arguments, "--no-drain"]) == 0
    assert pd.read_csv("out.csv")[["status", "end_time_ms"]].values.tolist() == [
        [":instance.status/running", 1003]
    ]
    assert "1 never ran (waiting at the end): b" in capsys.readouterr().err


def test_invalid_options_exit_with_status_1(arguments, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(arguments[:3])
    assert "usage:" in capsys.readouterr().err
    for extra_options, message in (
        ("--out-trace-file trace", "would overwrite the input"),
        ("--out-trace-file no/out.csv", "directory no does not exist"),
        ("--host-file absent", "absent: No such file"),
        ("--cycle-step-ms 0", "--cycle-step-ms must be"),
    ):
        assert main(arguments + extra_options.split()) == 1
        assert message in capsys.readouterr().err
