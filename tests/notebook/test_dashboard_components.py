"""The dashboard's parsers, estimates and layouts, with no experiment."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcnb.api import RunStatus
from hpcnb.notebook.dashboard import dependency_graph, panels, run_map
from hpcnb.notebook.dashboard.log_progress import ProgressParser, read_log_text
from hpcnb.notebook.dashboard.snapshot import Snapshot
from hpcnb.notebook.dashboard.states import STATE_NAMES, STATE_STYLES
from hpcnb.notebook.dashboard.throughput import estimate_throughput


def build_snapshot(names, states, start_times=np.nan, seconds=0.0, read_time=0.0):
    frame = pd.DataFrame({"name": names, "state": states, "seconds": seconds, "segment": 1})
    started = pd.to_datetime(pd.Series(start_times, frame.index), unit="s", utc=True)
    ended = (started + pd.to_timedelta(frame["seconds"], unit="s")).where(frame["state"] == "done")
    frame = frame.assign(started=started, ended=ended, submitted=pd.Timestamp(0, tz="UTC"))
    return Snapshot(frame.set_axis(frame.index.astype(str)), read_time=read_time)


@pytest.mark.parametrize(
    ("options", "log_text", "expected_progress"),
    [
        ({"pattern": r"(\S+)/(\S+)"}, "1/8\n2/8\nin/out", ("2 of 8", 0.25)),
        ({"pattern": r"^t=([\d,]+)", "total": 4000}, "t=1,000\nlast", ("1,000 of 4,000", 0.25)),
        ({"pattern": r"(\d+)/(\d+)"}, "3/0", ("3", None)),
        ({"generations": 10}, "UD: 7 Gen: 20 Orgs: 1", ("generation 20 of 10", 1)),
        ({}, "UD: 7 Gen: 2 Orgs: 1\nsaving", ("update 7", None)),
        ({}, "one\ntwo", ("two", None)),
    ],
)
def test_progress_is_parsed_from_the_last_valid_match(options, log_text, expected_progress):
    assert ProgressParser(**options).parse_log(log_text) == expected_progress


def test_escape_sequences_and_overwritten_text_are_removed_from_a_log(working_directory):
    (working_directory / "log").write_bytes(b"\x1b[31mred\x1b[0m\r\n 10%\r 90%\r\n\xff\n\n")
    assert read_log_text("log") == "red\n 90%\n\ufffd"


def test_remaining_time_accounts_for_durations_and_concurrency():
    # 100 runs started together and one has ended, so the rest need minutes, not 99 hours.
    concurrent = build_snapshot("a", ["done"] + ["running"] * 99, 0, [3600] + [0] * 99, 3600)
    assert estimate_throughput(concurrent, {}).seconds == pytest.approx(360)

    # Two at a time, 10 s each: 20 have ended, and 30 remain.
    start_times = [10 * (index // 2) for index in range(22)] + [np.nan] * 28
    states = ["done"] * 20 + ["running"] * 2 + ["queued"] * 28
    steady = build_snapshot("a", states, start_times, [10] * 20 + [0] * 30, read_time=100)
    assert estimate_throughput(steady, {}) == pytest.approx((0.2, 150))

    single_run = build_snapshot("a", ["running"], 0, read_time=60)
    assert np.isnan(estimate_throughput(single_run, {})).all()
    assert estimate_throughput(single_run, {0: 0.25}).seconds == 180


@given(
    st.lists(st.tuples(st.integers(0, 30), st.sampled_from(STATE_NAMES)), min_size=1, max_size=200)
)
def test_a_small_map_contains_every_run_once(runs):
    snapshot = build_snapshot(*zip(*runs, strict=True))
    layout = run_map.compute_layout(snapshot, panels.select_visible_conditions(snapshot))
    mapped_rows = np.concatenate([block[block != run_map.EMPTY] for block in layout.blocks])
    assert sorted(mapped_rows) == list(range(len(runs)))


def test_a_large_map_has_bounded_size_and_includes_a_single_failure():
    states = np.random.default_rng(1).choice(["done", "running", "queued", "timeout"], 100_000)
    states[54_321] = "failed"
    snapshot = build_snapshot(np.arange(100_000) // 1000, states.astype(object))
    layout = run_map.compute_layout(snapshot, panels.select_visible_conditions(snapshot))
    assert any(54_321 in block for block in layout.blocks)
    assert len("".join(run_map.render_blocks(layout, snapshot, "map"))) < 30_000


@given(st.sets(st.tuples(st.integers(0, 40), st.integers(0, 40)), max_size=80))
def test_any_graph_of_names_is_rendered_even_with_cycles(index_pairs):
    names = [f"n{index % 30}_{index}" for index in range(41)]
    edges = [(names[parent], names[child]) for parent, child in index_pairs]
    nodes = dependency_graph.build_nodes(names, edges)
    expected_conditions = sorted({index for pair in index_pairs for index in pair})
    assert sorted(code for node in nodes for code in node.conditions) == expected_conditions
    svg = dependency_graph.render_graph(nodes, np.ones((41, len(STATE_NAMES)), int))
    assert svg.count("<rect") == min(len(nodes), dependency_graph.MAX_NODES)


def test_no_two_states_differ_only_in_hue():
    plain_states = "done", "queued", "waiting", "removed"  # the last is never shown
    styles = [STATE_STYLES[state] for state in RunStatus if state not in plain_states]
    assert len({style.symbol_path for style in styles} - {""}) == len(styles)
