"""Parsers for the `qstat` output of PBS Pro, OpenPBS and TORQUE."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from hpcnb.backends.base import Unreachable
from hpcnb.backends.job import Cause, JobStatus

type JobAttributes = dict[str, Any]
type JobsById = dict[str, JobAttributes]

# `index` is None for a plain job, and empty for an array as a whole.
JOB_ID_PATTERN = re.compile(
    r"^(?P<number>[0-9]+)(?:\[(?P<index>[0-9]*)\])?(?P<server>\.\S+)?$", re.MULTILINE
)
_MIN_SIGNAL_EXIT_STATUS = 256  # from here, the job's shell was killed by a signal
_PRO_LIMIT_CAUSES: dict[int, Cause] = {-29: "timeout", -28: "timeout", -27: "memory", -26: "memory"}
_TORQUE_LIMIT_CAUSES: dict[int, Cause] = {-11: "timeout", -12: "timeout", -10: "memory"}
_PRO_DELETED_SUBSTATE = "91"


def parse_text(output: str) -> JobsById:
    """Parse PBS Pro's `qstat -f -w`, which prints one attribute per line."""
    jobs = {}
    for block in re.split(r"^Job Id: ", output, flags=re.MULTILINE)[1:]:
        job_id, _, lines = block.partition("\n")
        jobs[job_id.strip()] = dict(re.findall(r"^    (\S+) = (.*)$", lines, re.MULTILINE))
    return jobs


def parse_json(output: str) -> JobsById:
    """Parse PBS Pro's JSON. All values are strings, since a name such as 1.50 is not quoted."""
    if "{" not in output:
        return {}
    document = output[output.find("{") :]
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str, strict=False)
    try:
        return dict(decoder.raw_decode(document)[0].get("Jobs", {}))
    except ValueError:
        # Old releases do not escape values, so quote every scalar again and retry.
        scalar_member = r'^(\s*"[^"]*":)(?!\s*[\[{])(.*?)(,?)$'
        document = re.sub(scalar_member, _quote_member_value, document, flags=re.MULTILINE)
    try:
        return dict(decoder.raw_decode(document)[0].get("Jobs", {}))
    except ValueError as error:
        raise Unreachable(f"cannot parse qstat's output: {error}") from None


def _quote_member_value(member: re.Match[str]) -> str:
    key, value, comma = member.groups()
    return key + json.dumps(value.strip().strip('"')) + comma


def parse_xml(output: str) -> JobsById:
    """Parse TORQUE's XML, which is not well-formed: it does not escape a job name such as R&D.

    The output is empty if there are no jobs, and some releases print one document per job.
    """
    if output.rfind("</Data>") < output.rfind("<Data>"):
        raise Unreachable("qstat's output is truncated")
    output = re.sub(r"<(Variable_List|submit_args)>.*?</\1>", "", output, flags=re.DOTALL)
    jobs = {}
    for job_xml in output.split("<Job>")[1:]:
        attributes = dict(re.findall(r"<(\w+)>([^<]*)</\1>", job_xml))
        jobs[attributes.get("Job_Id", "")] = attributes
    return jobs


def filter_by_owner(jobs: JobsById, user: str) -> JobsById:
    """Return the jobs of `user`."""
    return {
        job_id: job
        for job_id, job in jobs.items()
        if job.get("Job_Owner", user).split("@")[0] == user
    }


def iter_statuses(
    jobs: JobsById, user: str, is_torque: bool = False, cancel_status: str | None = None
) -> Iterator[JobStatus]:
    """Yield the status of each of `user`'s plain jobs and array elements.

    `cancel_status` is TORQUE's exit_code_canceled_job, the exit status of every deleted job.
    """
    for job_id, job in filter_by_owner(jobs, user).items():
        if not (id_match := JOB_ID_PATTERN.match(job_id)):
            continue
        number, index, server = id_match.groups()
        if index == "":
            continue
        name = job.get("Job_Name", "")
        if index and is_torque:
            name = name.removesuffix(f"-{index}")
        identity = job_id, name, int(index or 0)
        if job.get("job_state") not in ("F", "X", "C"):
            array = jobs.get(f"{number}[]{server or ''}", {}) if index else {}
            yield _get_active_status(identity, job, array)
        elif cancel_status and job.get("exit_status") == cancel_status:
            yield JobStatus(*identity, "ended", "cancelled", "the job was deleted")
        elif is_torque or not index or "array_index" in job:
            # Without array_index, PBS Pro has purged the element or deleted it before it started,
            # and the attributes are those of its array.
            yield JobStatus(*identity, "ended", *_classify_exit(job, is_torque))


def iter_uncreated_statuses(arrays: JobsById, statuses: Iterable[JobStatus]) -> Iterator[JobStatus]:
    """Yield the elements of TORQUE's `arrays` that follow the last one in `statuses`.

    Beyond idle_slot_limit, the next element is created when an idle one starts or is deleted.
    An array whose elements have all ended therefore creates no more.
    """
    elements_by_array = defaultdict(list)
    for status in statuses:
        elements_by_array[status.id.replace(f"[{status.index}]", "[]")].append(status)
    for array_id, array in arrays.items():
        elements = elements_by_array[array_id]
        has_ended = elements and all(element.state == "ended" for element in elements)
        if "[]" not in array_id or array.get("job_state") == "C" or has_ended:
            continue
        next_index = max((element.index + 1 for element in elements), default=0)
        ranges = array.get("job_array_request", "").partition("%")[0]
        for first, last in re.findall(r"([0-9]+)(?:-([0-9]+))?", ranges):
            for index in range(max(int(first), next_index), int(last or first) + 1):
                job_id = array_id.replace("[]", f"[{index}]")
                yield JobStatus(job_id, array.get("Job_Name", ""), index, "queued")


def _get_active_status(
    identity: tuple[str, str, int], job: JobAttributes, array: JobAttributes
) -> JobStatus:
    state, comment = job.get("job_state"), job.get("comment", "")
    if state == "Q" and array.get("job_state") == "H":  # a held array's elements remain in Q
        return JobStatus(*identity, "held", detail=array.get("comment", "the array is held"))
    if state == "H" or (state == "Q" and "Can Never Run" in comment + array.get("comment", "")):
        detail = comment or array.get("comment", "the job is held")
        return JobStatus(*identity, "held", detail=detail)
    if state == "E":
        return JobStatus(*identity, "ending")
    if state in ("R", "S", "U"):  # a suspended job continues when its node is free
        return JobStatus(*identity, "running")
    return JobStatus(*identity, "queued", detail=comment if comment.startswith("Not Run") else "")


def _classify_exit(job: JobAttributes, is_torque: bool) -> tuple[Cause, str, int | None]:
    """Return the cause, detail and exit code of a job that has ended."""
    status_text = job.get("exit_status" if is_torque else "Exit_status")
    if status_text is None:
        return "cancelled", "the job was deleted before it started", None
    exit_status, detail = int(status_text), f"PBS says exit status {status_text}"
    limit_causes = _TORQUE_LIMIT_CAUSES if is_torque else _PRO_LIMIT_CAUSES
    if exit_status in limit_causes:
        return limit_causes[exit_status], detail, None
    if "preempted" in job.get("comment", "").lower():
        return "preempted", detail, None
    if exit_status >= _MIN_SIGNAL_EXIT_STATUS or job.get("substate") == _PRO_DELETED_SUBSTATE:
        return "cancelled", detail, None
    if exit_status < 0:
        return "node", detail, None
    was_restarted = int(job.get("run_count", 1)) > 1
    return "preempted" if was_restarted else "exited", detail, exit_status
