import json

import pytest

from hpcnb import telemetry
from hpcnb.cli.main import main
from hpcnb.telemetry import TelemetryError, TelemetryWarning


def test_totals_are_sums_and_peaks_have_both_bounds(job_files):
    job_files.write_summary(
        "z", node_rank=0, cpu_pct_sum_peak=90, rss_bytes_peak=5, major_faults_total=1
    )
    job_files.write_summary(
        "a",
        node_rank=1,
        duration_sec=20,
        cpu_core_seconds=30,
        cpu_pct_sum_peak=180,
        rss_bytes_peak=99,
        cgroup_mem_peak_bytes=7,
        major_faults_total=2,
        unknown_field=[1],
    )
    merged = telemetry.merge(job_files.directory, 7)
    assert merged == json.loads((job_files.directory / "psutil_7.summary.json").read_text())
    assert merged == telemetry.merge(job_files.directory, "7")
    assert (merged["event"], merged["schema"]) == ("job_summary", "merged-v1")
    assert (merged["cpu_core_seconds"], merged["major_faults_total"]) == (40, 3)
    assert merged["cpu_efficiency_pct_avg"] == 50
    bounds = ("max_node", "sum_of_nodes")
    assert [merged[f"cpu_pct_sum_peak_{bound}"] for bound in bounds] == [180, 270]
    assert [merged[f"mem_peak_bytes_{bound}"] for bound in bounds] == [7, 12]
    assert [node["hostname"] for node in merged["per_node"]] == ["z", "a"]


def test_jobs_with_similar_ids_are_excluded(job_files):
    for job_id in ("123", "1234", "4123", "123_4", "123.pbs"):
        job_files.write_summary(f"n123-{job_id}", job_id=job_id)
    assert telemetry.merge(job_files.directory, "123")["num_nodes_reporting"] == 1


def test_io_that_only_the_cgroup_counted_is_summed(job_files):
    job_files.write_summary("a", io_read_bytes_total=0, cgroup_io_read_bytes_total=100)
    job_files.write_summary("b", io_read_bytes_total=20)
    job_files.write_summary("c", io_read_bytes_total=3, cgroup_io_read_bytes_total=3)
    assert telemetry.merge(job_files.directory, 7)["io_read_bytes_total"] == 123


def test_missing_partial_and_unreadable_nodes_are_reported(job_files):
    job_files.write_manifest("a", "b", "c", "d")
    job_files.write_summary("a")
    job_files.write_summary("b", partial=True, exit_status=None)
    job_files.write_summary("c").write_text('{"job_id": "7", "hostn')
    with pytest.warns(TelemetryWarning) as caught_warnings:
        merged = telemetry.merge(job_files.directory)
    assert (merged["nodes_missing"], merged["nodes_partial"]) == (["c", "d"], ["b"])
    assert (merged["num_nodes_reporting"], merged["num_nodes_allocated"]) == (2, 4)
    messages = "\n".join(str(warning.message) for warning in caught_warnings)
    assert all(fragment in messages for fragment in ("psutil_7_c.log", "totals: c, d", "finish: b"))


def test_expected_nodes_match_by_short_name(job_files, capsys):
    job_files.write_summary("a")
    assert main(["telemetry", "merge", ".", "7", "--expect-nodes", "a.site, b.site,a"]) == 0
    stdout_text, stderr_text = capsys.readouterr()
    assert json.loads(stdout_text)["nodes_missing"] == ["b"] and "totals: b" in stderr_text


def test_a_copied_summary_is_not_counted_twice(job_files):
    (job_files.directory / "copy_7.summary.json").write_text(
        job_files.write_summary("a").read_text()
    )
    with pytest.warns(TelemetryWarning, match="more than one"):
        assert telemetry.merge(job_files.directory, 7)["cpu_core_seconds"] == 10


@pytest.mark.parametrize(
    ("statuses", "expected_status"), [((0, 0), 0), ((0, None), None), ((None, 137, 1), 137)]
)
def test_the_exit_status_is_the_first_failure_or_else_unknown_if_any_is(
    job_files, statuses, expected_status
):
    for rank, status in enumerate(statuses):
        job_files.write_summary(f"n{rank}", exit_status=status)
    assert telemetry.merge(job_files.directory, 7)["exit_status"] == expected_status


def test_timestamps_are_compared_chronologically(job_files):
    job_files.write_summary("a", t_start="2026-10-25T02:50:00+0200")
    job_files.write_summary("b", t_start="2026-10-25T02:10:00+0100")
    assert telemetry.merge(job_files.directory, 7)["t_start"] == "2026-10-25T02:50:00+0200"


@pytest.mark.parametrize("read_job", [telemetry.merge, telemetry.load])
def test_a_wrong_directory_or_job_id_lists_the_available_jobs(job_files, read_job):
    job_files.write_manifest("a", job_id="1.pbs")
    job_files.write_manifest("a", job_id="2.pbs")
    with pytest.raises(TelemetryError, match=r"job 1\. Available jobs: 1\.pbs, 2\.pbs"):
        read_job(job_files.directory, 1)
    with pytest.raises(TelemetryError, match="several jobs"):
        read_job(job_files.directory)
    with pytest.raises(TelemetryError, match="nonexistent: No such file"):
        read_job("nonexistent", 1)
