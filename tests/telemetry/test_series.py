import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from hpcnb import telemetry
from hpcnb.telemetry import TelemetryError, TelemetryWarning
from hpcnb.telemetry.streams import Stream
from recorder.fixtures import START_TIMESTAMP

reduced_examples = settings(
    max_examples=30,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)


def test_the_published_sample_is_loaded(shared_data):
    with pytest.warns(TelemetryWarning, match="only 1 of 2 nodes"):
        job = telemetry.load(shared_data / "telemetry", "12345.gadi-pbs")
    assert job.series().cpu_core_seconds.sum() == pytest.approx(5.482, abs=0.001)
    assert (job.summary["samples_total"], job.summary["exit_status"]) == (3, 0)
    assert job.summary["io_read_bytes_total"] == 4294967296 - 2415919104  # excludes earlier I/O


def test_samples_are_weighted_by_their_time_in_the_bucket(job_files):
    lines = [
        job_files.format_sample("a", 0.25, 0.25, cpu_pct_sum=400),
        job_files.format_sample("a", 1.5, 1.25, cpu_pct_sum=80),
    ]
    (job_files.directory / "a.ndjson").write_text("".join(lines))
    series = telemetry.load(".").series("1s")
    assert series.cpu_pct_sum.tolist() == [160, 80]
    assert series.cpu_pct_sum_peak.tolist() == [400, 80]
    assert series.cpu_core_seconds.tolist() == [1.6, 0.4]
    assert series.index[0].timestamp() == START_TIMESTAMP


def test_an_absent_node_is_not_a_zero(job_files):
    job_files.write_manifest("a", "late", "never")
    job_files.write_stream("a", [100] * 4, rss_bytes_sum=[8] * 4)
    path = job_files.write_stream(
        "late", [50] * 2, start_time=1.5, rss_bytes_sum=[1] * 2, exit_status=None
    )
    path.write_text(path.read_text() + job_files.format_sample("late", 5, cpu_pct_sum=10))
    with pytest.warns(TelemetryWarning, match="never"):
        job = telemetry.load(".", 7)
    series = job.series()
    assert series.nodes_reporting.tolist() == [1, 2, 1, 0, 1]
    np.testing.assert_allclose(series.cpu_pct_sum, [100, 150, 50, np.nan, 10])
    np.testing.assert_allclose(series.mem_bytes_peak, [8, 9, 1, np.nan, 0])
    by_node = job.series(by_node=True).cpu_pct_sum.unstack("hostname")
    assert by_node.count().to_dict() == {"a": 2, "late": 3, "never": 0}


def test_peaks_at_different_times_are_not_added(job_files):
    job_files.write_stream("a", [0, 400, 0, 0, 0])
    job_files.write_stream("b", [0, 10, 300, 0], start_time=0.2)
    job = telemetry.load(".", 7)
    assert job.summary["cpu_pct_sum_peak_sum_of_nodes"] == 700
    peak, peak_time = job.peaks().loc["cpu_pct_sum"]
    assert (peak, peak_time.timestamp()) == (410, pytest.approx(START_TIMESTAMP + 0.7, abs=0.001))
    assert job.series("1h").cpu_pct_sum_peak.tolist() == [410]


def test_counters_become_rates_and_never_go_negative(job_files):
    columns = {"io_write_bytes": [900, 1000, 40, 60], "net_sent_bytes": [1, 2, 3, 4]}
    job_files.write_stream("a", [0] * 4, **columns)
    series = telemetry.load(".", 7).series(0.5)
    assert series.io_write_bytes_per_sec.tolist() == [0, 200, 0, 40]
    assert series.net_sent_bytes_per_sec.tolist() == [2, 4, 6, 8]


def test_a_running_job_is_read_incrementally_across_an_incomplete_line(job_files):
    path = job_files.write_stream("a", [100, 100], exit_status=None)
    line = job_files.format_sample("a", 1.5, cpu_pct_sum=30, new_key={"event": "job_end", "t": [1]})
    with path.open("a") as stream:
        print(line[:40], end="", file=stream, flush=True)
        job = telemetry.load(".", 7)
        assert job.running and not job.warnings and not job.refresh()
        assert job.series().cpu_pct_sum.tolist() == [100]
        print(line[40:], end="", file=stream, flush=True)
        job_files.write_stream("b", [1])
        assert job.series().cpu_pct_sum.tolist() == [101, 30]
        print(json.dumps({"event": "job_end", "exit_status": 2}), file=stream, flush=True)
    with path.open("r+") as stream:
        stream.write("?" * 200)  # only a reader that restarts at offset 0 would see this
    assert job.refresh() and not job.running and not job.warnings
    assert job.summary["exit_status"] == 2


@pytest.mark.parametrize("sample_count", [1, 2000, 20000])
def test_the_end_event_is_found_in_a_stream_of_any_length(job_files, sample_count):
    job_files.write_stream("a", [100] * sample_count, exit_status=3)
    summary = telemetry.load(".", 7).summary
    assert (summary["exit_status"], summary["samples_total"]) == (3, sample_count)


def test_corrupt_lines_are_skipped_and_reported(job_files):
    path = job_files.write_stream("a", [100] * 4)
    lines = path.read_text().splitlines()
    lines[2:2] = [lines[1][:30], "\0" * 9, "[1]", "", '{"event": "note"}', lines[1]]
    path.write_text("\ufeff" + "\r\n".join(lines))
    with pytest.warns(TelemetryWarning, match="corrupt lines skipped in psutil_7_a.log: 3"):
        job = telemetry.load(".", 7)
    assert job.series().cpu_core_seconds.tolist() == [1, 1]
    assert (job.summary["exit_status"], job.summary["cpu_core_seconds"]) == (0, 2)


@pytest.mark.parametrize("bucket", ["soon", "0s", -1, None, float("nan"), "1ms"])
def test_an_invalid_bucket_is_rejected(job_files, bucket):
    job_files.write_stream("a", [1, 1], interval=3000)
    with pytest.raises(TelemetryError, match="bucket"):
        telemetry.load(".", 7).series(bucket)


def test_a_job_without_samples_has_an_empty_series(job_files):
    job_files.write_manifest("a")
    with pytest.warns(TelemetryWarning, match="no node has reported"):
        job = telemetry.load(".")
    assert job.running and job.series().empty and job.peaks().empty
    assert job.series(by_node=True).empty


@reduced_examples
@given(st.lists(st.integers(0, 900), max_size=8))
def test_the_result_is_independent_of_read_boundaries(job_files, split_offsets):
    path = job_files.write_stream("a", [5, 6, 7, 8, 9], io_read_bytes=[1, 2, 4, 8, 16])
    content, stream = path.read_bytes(), Stream(path)
    for offset in (*sorted(split_offsets), len(content)):
        path.write_bytes(content[:offset])
        stream.read_new_lines()
    assert stream["cpu_pct_sum"].tolist() == [5, 6, 7, 8, 9]
    assert stream["io_read_bytes"].tolist() == [0, 1, 2, 4, 8]
    assert stream.end_event and not stream.corrupt_line_count


NODE_SAMPLES = st.lists(
    st.tuples(st.integers(0, 9), st.integers(1, 15), st.integers(0, 400)), min_size=1
)


@reduced_examples
@given(st.lists(NODE_SAMPLES, min_size=1, max_size=3), st.sampled_from([1, 4, 10, 50]))
@example(nodes=[[(0, 1, 0)] * 4, [(0, 1, 0), (9, 2, 1)]], bucket_tenths=1)
def test_the_series_matches_a_reference_grid_of_tenths_of_a_second(job_files, nodes, bucket_tenths):
    width = 24 * max(map(len, nodes))
    grid = np.full((len(nodes), width + -width % bucket_tenths), np.nan)
    with tempfile.TemporaryDirectory() as directory:
        for node, samples in enumerate(nodes):
            end_index, text = 0, ""
            for gap, length, cpu_percent in samples:
                end_index += max(gap - 6, 0) + length
                grid[node, end_index - length : end_index] = cpu_percent
                text += job_files.format_sample(
                    f"n{node}", end_index / 10, length / 10, cpu_pct_sum=cpu_percent
                )
            Path(directory, f"n{node}.log").write_text(text)
        series = (
            telemetry.load(directory, 7).series(bucket_tenths / 10).query("nodes_reporting > 0")
        )
    cells = np.ma.masked_invalid(grid).reshape(len(nodes), -1, bucket_tenths)
    np.testing.assert_allclose(series.cpu_pct_sum, cells.mean(2).sum(0).compressed(), atol=0.01)
    np.testing.assert_allclose(series.cpu_pct_sum_peak, cells.sum(0).max(1).compressed())
    assert series.cpu_core_seconds.sum() == pytest.approx(np.nansum(grid) / 1000, abs=1e-4)
