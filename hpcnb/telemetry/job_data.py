"""A job's loaded telemetry: its summary and its series."""

import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from hpcnb.recorder import discovery, merging
from hpcnb.recorder.diagnostics import TelemetryError
from hpcnb.recorder.records import NodeSummary
from hpcnb.telemetry import frames
from hpcnb.telemetry.segment import Segment
from hpcnb.telemetry.series import NodeSeries
from hpcnb.telemetry.streams import Stream


def list_latest_attempt_job_ids(directory: Path) -> list[str]:
    """Return the job ids, `RUN.ATTEMPT.SEGMENT`, of a run's latest attempt, in segment order."""
    job_ids = discovery.list_manifest_job_ids(directory) if directory.is_dir() else []
    matches = [re.fullmatch(r".+\.(\d+)\.(\d+)", job_id) for job_id in job_ids]
    segments = sorted((int(match[1]), int(match[2]), match[0]) for match in matches if match)
    return [job_id for attempt, _, job_id in segments if attempt == segments[-1][0]]


class JobData:
    """The data of a `Job`, from which its advice and views are computed.

    With a `run_name`, the job is that run, and `refresh` also finds its new segments.
    """

    def __init__(
        self, directory: Path, job_ids: Sequence[str], run_name: str | None = None
    ) -> None:
        self.directory = directory
        self.name = run_name or job_ids[-1]
        self.segments = [Segment(directory, job_id) for job_id in job_ids]
        self.series_by_host: dict[str, NodeSeries] = {}
        self.lock = threading.RLock()  # the widget refreshes from a thread
        self._is_run = run_name is not None
        self.refresh()

    def refresh(self) -> bool:
        """Read the data written since the previous call, and return whether there was any."""
        with self.lock:
            if self._is_run and (job_ids := list_latest_attempt_job_ids(self.directory)):
                segments_by_id = {segment.job_id: segment for segment in self.segments}
                self.segments = [
                    segments_by_id.get(job_id) or Segment(self.directory, job_id)
                    for job_id in job_ids
                ]
            segment_changes = [segment.read_new_data() for segment in self.segments]
            if not any(segment_changes):
                return False
            streams_by_host: dict[str, list[Stream]] = {}
            for stream in self.streams:
                if stream.sample_count:
                    streams_by_host.setdefault(stream.hostname, []).append(stream)
            self.series_by_host = {
                host: NodeSeries(streams) for host, streams in streams_by_host.items()
            }
            return True

    @property
    def streams(self) -> list[Stream]:
        """The stream of each node, in each segment."""
        return [stream for segment in self.segments for stream in segment.streams]

    @property
    def nodes(self) -> list[NodeSummary]:
        """The summary of each reporting node, in each segment."""
        return [node for segment in self.segments for node in segment.nodes]

    @property
    def hosts(self) -> list[str]:
        """The name of every node, including missing nodes, in order of rank."""
        expected_hosts = [host for segment in self.segments for host in segment.expected_hosts]
        ranked_nodes = sorted(self.nodes, key=lambda node: (node.node_rank or 0, node.hostname))
        return list(dict.fromkeys([*expected_hosts, *(node.hostname for node in ranked_nodes)]))

    @property
    def running(self) -> bool:
        """Whether a logger is still writing."""
        return self.segments[-1].is_running

    @property
    def summary(self) -> dict[str, Any]:
        """The merged summary, as from `merge`. A stream replaces an unfinished node summary."""
        with self.lock:
            summaries = [segment.merge_summaries() for segment in self.segments if segment.nodes]
            if not summaries:
                raise TelemetryError(f"no node of job {self.name} has reported yet")
            combined = merging.combine_segment_summaries(summaries)
            missing_hosts = list(combined["nodes_missing"])
            for segment in self.segments:
                if not segment.nodes:
                    missing_hosts += segment.expected_hosts
            return combined | {"nodes_missing": missing_hosts}

    @property
    def warnings(self) -> list[str]:
        """Messages that describe what the reported values omit."""
        if self.nodes:
            messages = merging.describe_missing_data(self.summary, self.running)
        else:
            messages = ["no node has reported"]
        return messages + [message for segment in self.segments for message in segment.warnings]

    def series(self, bucket: str | float = "1s", by_node: bool = False) -> pd.DataFrame:
        """Return the usage over time, with one row for each `bucket` ("1s", "5min", or seconds).

        A node's value is the mean of its samples, each weighted by its time in the bucket. The
        job's is the sum over the `nodes_reporting`, and NaN if there are none. The `_peak` columns
        are the highest sum at any instant of the bucket. With `by_node`, there is a row for each
        node and bucket instead. New data in a running job's files is read first.
        """
        bucket_seconds = frames.parse_bucket(bucket)
        with self.lock:
            self.refresh()
            if by_node:
                return frames.build_node_frame(self.series_by_host, self.hosts, bucket_seconds)
            return frames.build_job_frame(list(self.series_by_host.values()), bucket_seconds)

    def peaks(self) -> pd.DataFrame:
        """Return each measure's highest simultaneous sum over the nodes, and its time."""
        with self.lock:
            return frames.build_peak_frame(list(self.series_by_host.values()))
