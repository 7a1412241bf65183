import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcnb import telemetry
from hpcnb.telemetry.advice import build_advice_row
from hpcnb.telemetry.usage import ResourceUsage

GB = 2**30
BOOKED_LIMITS = {"booked_walltime_sec": 36000, "booked_mem_bytes": 16 * GB}
pytestmark = pytest.mark.filterwarnings("ignore::hpcnb.telemetry.TelemetryWarning")


def get_advice(
    job_files, cpu_percents=(103,) * 60, memory_gb=2, start_fields=BOOKED_LIMITS, **options
):
    job_files.write_stream(
        "a",
        cpu_percents,
        interval=60,
        start_fields=start_fields,
        rss_bytes_sum=[memory_gb * GB] * len(cpu_percents),
        **options,
    )
    job = telemetry.load(".", 7)
    return telemetry.request(job.advice()), job.advice().loc["7"]


def test_an_excessive_request_is_reduced_to_the_usage_plus_headroom(job_files):
    request, row = get_advice(job_files)
    assert request == {"ppn": 1, "mem_request": 2.6, "walltime": 1.4}
    assert type(request["ppn"]) is int
    assert (row.ppn_booked, row.mem_booked, row.walltime_booked) == (4, 16, 10)
    assert (row.complete, row.note) == (True, "3 of 4 cores are idle")


def test_a_short_cpu_burst_adds_walltime_and_not_cores(job_files):
    request, _ = get_advice(job_files, cpu_percents=[100] * 98 + [400] * 2)
    assert request["ppn"] == 1 and request["walltime"] >= 106 / 60 * 1.25


@pytest.mark.parametrize("status", [None, 1, 137, 143])
def test_nothing_is_lowered_after_a_run_that_did_not_complete(job_files, status):
    request, row = get_advice(job_files, exit_status=status)
    assert request == {"ppn": 4, "mem_request": 16, "walltime": 10}
    assert not row.complete and "nothing is lowered" in row.note


def test_nothing_is_lowered_when_a_node_is_missing(job_files):
    job_files.write_manifest("a", "b")
    request, _ = get_advice(job_files, start_fields=BOOKED_LIMITS | {"num_nodes": 2})
    assert request == {"ppn": 4, "mem_request": 8, "walltime": 10}


def test_a_limit_that_killed_the_job_is_doubled(job_files):
    assert get_advice(job_files, cpu_percents=[100] * 600, exit_status=143)[0]["walltime"] == 20
    assert get_advice(job_files, memory_gb=15.9, exit_status=137)[0]["mem_request"] == 32


def test_a_killed_job_with_unknown_limits_gets_no_advice_for_them(job_files):
    assert get_advice(job_files, start_fields={}, exit_status=137)[0] == {"ppn": 4}


def test_the_page_cache_is_excluded_from_the_memory_request(job_files):
    job_files.write_summary(
        "a", cgroup_mem_peak_bytes=16 * GB, mem_held_bytes_peak=2 * GB, **BOOKED_LIMITS
    )
    assert telemetry.load(".", 7).advice().mem_request.item() == 2.6


def test_cores_that_are_all_partly_busy_are_kept():
    row = build_advice_row(
        ResourceUsage(
            ppn_booked=8, cpus_busy=2.4, busy_process_count=7.9, mem_peak=1, walltime_used=1
        )
    )
    assert row["ppn"] == 8 and "partly busy" in row["note"]


def test_a_run_combines_all_segments_of_its_latest_attempt(job_files):
    job_files.directory /= "telemetry"
    assert telemetry.load_run(".") is None
    job_files.directory.mkdir()
    for segment, status in ((".1.1", 1), (".2.9", 85), (".2.10", 0)):
        job_files.write_manifest("a", job_id=f"r{segment}")
        start_time = 99 - status
        job_files.write_stream(
            "a",
            [100] * 4,
            start_time,
            job_id=f"r{segment}",
            exit_status=status,
            start_fields=BOOKED_LIMITS,
        )
        job = telemetry.load_run(".")
    assert (job.summary["cpu_core_seconds"], job.summary["duration_sec"]) == (4, 4)
    assert job.series().cpu_core_seconds.sum() == 4
    assert job.advice().loc["r", ["walltime", "complete"]].tolist() == [10, True]


POSITIVE_VALUES = st.floats(0.01, 500)


@given(st.tuples(*[POSITIVE_VALUES] * 6), st.booleans(), st.booleans())
def test_advice_covers_the_usage_and_never_lowers_an_incomplete_run(
    values, is_incomplete, was_killed
):
    cpus, peak_gb, hours, cpus_booked, mem_booked, hours_booked = values
    usage = ResourceUsage(
        cpus_busy=cpus,
        mem_peak=peak_gb,
        walltime_used=hours,
        ppn_booked=math.ceil(cpus_booked),
        mem_booked=mem_booked,
        walltime_booked=hours_booked,
        incomplete_reason="exit status 1" if is_incomplete else "",
        was_killed=was_killed and is_incomplete,
    )
    row = build_advice_row(usage)
    assert row["ppn"] >= cpus - 0.5 and row["mem_request"] > peak_gb and row["walltime"] > hours
    if is_incomplete:
        assert row["ppn"] >= cpus_booked
        assert row["mem_request"] >= mem_booked and row["walltime"] >= hours_booked
