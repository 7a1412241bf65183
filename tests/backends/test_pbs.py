"""PBS Pro on recorded output of OpenPBS 23.06, and TORQUE on its documented formats."""

import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from backends.fake_commands import FakeCommands
from hpcnb import JobDescription, backends
from hpcnb.backends import pbs, qstat
from hpcnb.backends.base import Full, Rejected, Unreachable

RECORDED_DIRECTORY = Path(__file__).with_name("recorded")
PRO_VERSION, TORQUE_VERSION = (
    "echo 'pbs_version = 23.06.06'",
    r"printf 'Version: 6.1.3\nCommit: 1\n' >&2",
)
FULL_JOB = JobDescription(
    executable="true", name="7up.tag", count=3, walltime=26.5, mem_request=2, ppn=4, nodes=2,
    gpus=1, queue="long", account="lab", features=["fast"], email="me@example.org",
)  # fmt: skip


@pytest.fixture
def commands(tmp_path, monkeypatch):
    monkeypatch.setattr(pbs, "user_name", lambda: "ada")
    return FakeCommands(tmp_path / "bin")


def create_pbs_backend(commands, version_command, body=""):
    commands.write_script(
        "qstat", f'if [ "$1" = --version ]; then {version_command}; exit; fi\n{body}'
    )
    return commands.create_backend(pbs.Pbs)


def read_recorded_statuses(file_name):
    jobs = qstat.parse_json((RECORDED_DIRECTORY / file_name).read_text())
    return {status.id: status for status in qstat.iter_statuses(jobs, "ada")}


def extract_directives(script):
    return [line[5:] for line in script.splitlines() if line.startswith("#PBS ")]


def format_torque_job(job_id, state, name="r.tag", owner="ada", **attributes):
    fields = {"Job_Id": job_id, "Job_Name": name, "Job_Owner": f"{owner}@h", "job_state": state}
    elements = (f"<{tag}>{value}</{tag}>" for tag, value in (fields | attributes).items())
    return f"<Job>{''.join(elements)}</Job>"


def test_running_array_has_one_status_per_element():
    statuses = read_recorded_statuses("array-running.json")
    assert "1[].pbs" not in statuses
    elements = [statuses[f"1[{index}].pbs"] for index in range(6)]
    assert [status.state for status in elements] == ["ended"] * 2 + ["running"] * 2 + ["queued"] * 2
    assert [status.index for status in elements] == list(range(6))
    assert [status.exit_code for status in elements] == [
        0,
        0,
        None,
        None,
        None,
        None,
    ]  # although Q has Exit_status 0


def test_history_reports_failed_element_deleted_job_and_held_arrays():
    statuses = read_recorded_statuses("all-finished.json")
    assert (statuses["1[2].pbs"].cause, statuses["1[2].pbs"].exit_code) == ("exited", 1)
    assert statuses["4.pbs"].cause == "cancelled"
    assert {statuses[job_id].state for job_id in ("6[20000].pbs", "7[9].pbs", "9.pbs")} == {"held"}
    assert not list(
        qstat.iter_statuses(
            qstat.parse_json((RECORDED_DIRECTORY / "all-finished.json").read_text()), "bo"
        )
    )


def test_query_parses_text_output_from_one_call(commands):
    backend = create_pbs_backend(
        commands, PRO_VERSION, f"cat {RECORDED_DIRECTORY / 'array-running.txt'}"
    )
    states = [(status.index, status.state) for status in backend.query([])]
    assert states == [
        (1, "running"),
        (2, "queued"),
    ]  # element 0 is in X, with its array's Exit_status
    assert {status.name for status in backend.query([])} == {"r.0123456789"}
    assert len(commands.read_calls()) == 3  # one for the dialect, and one for each query


def test_query_falls_back_to_json_if_qstat_prints_a_table(commands):
    json_path = RECORDED_DIRECTORY / "array-running.json"
    body = f'case "$*" in *json) cat {json_path};; *) echo Job ID Username;; esac'
    assert len(create_pbs_backend(commands, PRO_VERSION, body).query([])) == 6


@pytest.mark.parametrize(
    ("is_torque", "exit_status", "expected_cause"),
    [
        (False, -29, "timeout"), (False, 271, "cancelled"), (False, -27, "memory"),
        (False, -3, "node"), (False, 137, "exited"),
        (True, -11, "timeout"), (True, 271, "cancelled"), (True, -10, "memory"),
    ],
)  # fmt: skip
def test_exit_status_determines_cause(is_torque, exit_status, expected_cause):
    job = {"job_state": "C", "exit_status" if is_torque else "Exit_status": str(exit_status)}
    assert [status.cause for status in qstat.iter_statuses({"5.h": job}, "ada", is_torque)] == [
        expected_cause
    ]


@given(st.text(st.characters(exclude_characters="\n\r", exclude_categories=["Cs"]), max_size=30))
def test_json_parser_accepts_unescaped_values(text):
    job = ['"Job_Name":1.50,', f'"V":"\\q{text}",', '"x":007']
    lines = ["{", '"Jobs":{', '"5.h":{', *job, "}}}"]
    assert qstat.parse_json("\n".join(lines))["5.h"]["Job_Name"] == "1.50"


def test_truncated_output_is_not_an_empty_queue():
    assert qstat.parse_json('{"pbs_version":"23.06.06"}') == qstat.parse_xml("") == {}
    with pytest.raises(Unreachable):
        qstat.parse_json((RECORDED_DIRECTORY / "array-running.json").read_text()[:3000])
    with pytest.raises(Unreachable):
        qstat.parse_xml(f"<Data>{format_torque_job('1.h', 'R')}<Job>")


def test_explain_is_empty_if_history_is_disabled(commands):
    body = "echo 'qstat: PBS is not configured to maintain job history' >&2"
    assert create_pbs_backend(commands, PRO_VERSION, body).explain(["1[0].h", "2.h"]) == []
    assert len(commands.read_calls()) == 2


def test_explain_queries_one_array_per_call(commands):
    backend = create_pbs_backend(
        commands, PRO_VERSION, f"cat {RECORDED_DIRECTORY / 'all-finished.json'}"
    )
    assert "1[2].pbs" in {
        status.id for status in backend.explain(["1[2].pbs", "1[3].pbs", "4.pbs"])
    }
    assert [call.split()[-1] for call in commands.read_calls()[1:]] == ["1[].pbs", "4.pbs"]


def test_pro_script_has_select_and_rerunnable_array(commands):
    script = create_pbs_backend(commands, PRO_VERSION).script(FULL_JOB)
    assert extract_directives(script)[:10] == [
        "-N j7up.tag", "-J 0-2", "-r y",
        "-l select=2:ncpus=4:mpiprocs=4:mem=2048mb:ngpus=1:fast=True", "-l place=scatter",
        "-l walltime=26:30:00", "-q long", "-A lab", "-M me@example.org", "-m aej",
    ]  # fmt: skip
    assert 'HPCNB_INDEX="$PBS_ARRAY_INDEX"' in script


def test_torque_script_has_nodes_and_torque_array(commands):
    script = create_pbs_backend(commands, TORQUE_VERSION).script(FULL_JOB)
    assert extract_directives(script)[:6] == [
        "-N j7up.tag", "-t 0-2", "-r n", "-l nodes=2:ppn=4:gpus=1:fast", "-l mem=4096mb",
        "-l walltime=26:30:00",
    ]  # fmt: skip
    assert 'HPCNB_INDEX="$PBS_ARRAYID"' in script


@pytest.mark.parametrize("version_command", [PRO_VERSION, TORQUE_VERSION])
def test_single_element_is_submitted_as_plain_job(commands, version_command):
    backend, job = create_pbs_backend(commands, version_command), JobDescription(executable="true")
    commands.set_output("qsub", "Maintenance on day 5\n12.head.example.org\n")
    assert not [
        line for line in extract_directives(backend.script(job)) if line[:2] in ("-J", "-t")
    ]
    assert backend.submit(job, "job.sh") == ["12.head.example.org"]


def test_torque_submit_waits_until_array_elements_exist(commands):
    marker_path = commands.directory / "ready"
    job_xml = format_torque_job("8[0].h", "Q")
    body = f"[ -e {marker_path} ] || {{ touch {marker_path}; exit 153; }}; echo '{job_xml}'"
    commands.set_output("qsub", "8[].h\n")
    assert create_pbs_backend(commands, TORQUE_VERSION, body).submit(FULL_JOB, "s") == [
        "8[0].h",
        "8[1].h",
        "8[2].h",
    ]
    assert commands.read_calls().count("qstat -x 8[0].h") == 2


def test_torque_query_filters_by_user_and_strips_name_suffix(commands):
    jobs = [
        format_torque_job("8[0].h", "C", "r.tag-0", exit_status=3),
        format_torque_job("8[1].h", "R", "r.tag-1"),
        format_torque_job("9.h", "W", "watch.tag-1"),
        format_torque_job("10.h", "H"),
        format_torque_job("11.h", "R", owner="bo", Variable_List="A=<&\x01"),
        format_torque_job("12.h", "R", "R&D <Data>", owner="bo"),
    ]
    text = shlex.quote(f'<?xml version="1.0"?>\n<Data>{"".join(jobs)}</Data>')
    statuses = create_pbs_backend(commands, TORQUE_VERSION, f"echo {text}").query([])
    assert [(status.name, status.index, status.state, status.exit_code) for status in statuses] == [
        ("r.tag", 0, "ended", 3), ("r.tag", 1, "running", None),
        ("watch.tag-1", 0, "queued", None), ("r.tag", 0, "held", None),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("stderr", "exit_status", "expected_error"),
    [
        ("qsub: would exceed queue generic's per-user limit", 38, Full),
        ("qsub: submit error (Maximum number of jobs already in queue for user)", 1, Full),
        ("qsub: Maximum number of jobs already in complex", 38, Full),
        ("qsub: Maximum number of jobs for user bo already in queue long", 38, Full),
        ("qsub: Maximum number of jobs in 'Q' state for group lab already in complex", 38, Full),
        ("qsub: Pbs Server is currently too busy to service this request.", 1, Unreachable),
        ("qsub: Job violates queue and/or server resource limits", 188, Rejected),
        ("qsub: Queue is not enabled", 39, Full),
        ("qsub: Request not allowed: Server shutting down", 1, Unreachable),
        ("qsub: No free connections", 1, Unreachable),
        ("qsub: submit error (Time out)", 1, Unreachable),
        ("qsub: Failed to save job/resv, refer server logs for details", 1, Unreachable),
        ("qsub: Unknown queue", 170, Rejected),
        ("qsub: Bad UID for job execution", 175, Rejected),
        ("Connection refused\nqsub: cannot connect to server pbs (errno=15010)", 1, Unreachable),
        ("", 0, Unreachable),
    ],
)
def test_submit_errors_are_classified(commands, stderr, exit_status, expected_error):
    commands.set_output("qsub", stderr=stderr, exit_status=exit_status)
    with pytest.raises(expected_error):
        create_pbs_backend(commands, PRO_VERSION).submit(FULL_JOB, "job.sh")


def test_cancel_ignores_finished_job_but_not_unreachable_server(commands):
    commands.set_output("qdel", stderr="qdel: Job has finished 1.h", exit_status=35)
    commands.create_backend(pbs.Pbs).cancel(["1.h"])
    for message in ("cannot connect to server h (errno=15010)", "Pbs Server is currently too busy"):
        commands.set_output("qdel", stderr=f"qdel: {message}", exit_status=1)
        with pytest.raises(Unreachable):
            commands.create_backend(pbs.Pbs).cancel(["1.h"])


@pytest.mark.parametrize("scope", ["queue long", "complex"])
@pytest.mark.parametrize("state", ["", "in 'Q' state "])
@pytest.mark.parametrize("entity", ["", "for user bo ", "for group lab ", "for project p "])
def test_every_job_count_limit_is_a_full_queue(commands, scope, state, entity):
    message = f"qsub: Maximum number of jobs {state}{entity}already in {scope}"
    commands.set_output("qsub", stderr=message, exit_status=38)
    with pytest.raises(Full):
        create_pbs_backend(commands, PRO_VERSION).submit(FULL_JOB, "job.sh")


def create_torque_backend(commands, elements=(), arrays=(), server=""):
    outputs = {"-t": f"<Data>{''.join(elements)}</Data>", "-B": server}
    outputs["-x"] = f"<Data>{''.join(arrays)}</Data>"
    cases = "".join(f"{flag}) echo {shlex.quote(text)};; " for flag, text in outputs.items())
    return create_pbs_backend(commands, TORQUE_VERSION, f"case $1 in {cases}esac")


@pytest.mark.parametrize(
    ("element_states", "array_state", "expected_indexes"),
    [
        ({1: "R", 2: "Q"}, "R", [3, 4]),  # element 0 has been purged
        ({}, "Q", [0, 1, 2, 3, 4]),
        ({0: "C", 1: "C"}, "Q", []),  # `qdel all` stops the creation of elements
        ({}, "C", []),
        ({}, None, []),
    ],
)
def test_uncreated_torque_elements_are_queued_while_the_array_can_create_them(
    commands, element_states, array_state, expected_indexes
):
    elements = [
        format_torque_job(f"8[{index}].h", state, f"r.tag-{index}")
        for index, state in element_states.items()
    ]
    arrays = [format_torque_job("9[].h", "Q", owner="bo", job_array_request="0-9")]
    if array_state:
        arrays.append(format_torque_job("8[].h", array_state, job_array_request="0-4%2"))
    statuses = create_torque_backend(commands, elements, arrays).query(["8[4].h"])
    assert [(job.id, job.name, job.index, job.state) for job in statuses[len(elements) :]] == [
        (f"8[{index}].h", "r.tag", index, "queued") for index in expected_indexes
    ]


def test_exit_code_canceled_job_is_a_cancel(commands):
    jobs = [format_torque_job(f"{code}.h", "C", exit_status=code) for code in (100, 1, 0)]
    backend = create_torque_backend(commands, jobs, server="    exit_code_canceled_job = 100")
    assert [job.cause for job in backend.query([])] == ["cancelled", "exited", "exited"]
    assert {job.cause for job in create_torque_backend(commands, jobs).query([])} == {"exited"}


def test_torque_deletes_in_index_order_and_reports_a_busy_server(commands):
    backend = create_torque_backend(commands)
    commands.set_output("qdel", stderr="qdel: nonexistent job id: 8[9].h", exit_status=153)
    backend.cancel(["8[10].h", "8[9].h"])
    assert commands.read_calls()[-1] == "qdel 8[9].h 8[10].h"
    noise = "qdel: nonexistent job id: 8[9].h\n" * 400
    commands.set_output("qdel", stderr=f"{noise}qdel: Pbs Server is currently too busy\n{noise}")
    with pytest.raises(Unreachable, match="too busy"):
        backend.cancel(["8[9].h"])


def test_torque_array_output_goes_to_the_job_directory(commands, tmp_path):
    backend = create_torque_backend(commands, arrays=[format_torque_job("8[0].h", "Q")])
    assert "-o pbs.out" in extract_directives(backend.script(FULL_JOB))
    assert "-o /dev/null" in extract_directives(backend.script(JobDescription(executable="true")))
    commands.write_script("qsub", "touch pbs.out; echo '8[].h'")
    backend.submit(FULL_JOB, f"{tmp_path}/job.sh")
    assert (tmp_path / "pbs.out").exists()


def test_qdel_receives_one_id_or_index_range_per_call(commands):
    commands.set_output("qdel")
    create_pbs_backend(commands, PRO_VERSION).cancel(
        ["3.h", *(f"7[{index}].h" for index in (10, 9, 2, 8, 0)), "8[11].h"]
    )
    ids = ("3.h", "7[0].h", "7[2].h", "7[8-10].h", "8[11].h")
    assert commands.read_calls()[1:] == [f"qdel {job_id}" for job_id in ids]


def test_site_and_time_left_are_parsed(commands):
    lines = "Server: head", "max_array_size = 500", "Resource_List.walltime = 01:00:00"
    text = "\n    ".join([*lines, "resources_used.walltime = 00:00:10"])
    backend = create_pbs_backend(commands, PRO_VERSION, f"echo '{text}'")
    assert (backend.site().name, backend.site().largest_array) == ("head", 500)
    assert backend.time_left("1.h") == 3580


def test_detection_requires_pbsnodes_in_addition_to_qsub(commands):
    commands.set_output("qsub")
    with pytest.raises(backends.Error, match="has qsub"):
        backends.detect_backend({"PATH": str(commands.directory)}, None)
    commands.set_output("pbsnodes")
    assert backends.detect_backend({"PATH": str(commands.directory)}, None) == "pbs"
