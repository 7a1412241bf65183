import contextlib
import gzip
import json
import warnings

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clusters.slurm import SlurmCluster
from hpcnb import sim
from hpcnb.sim.sacct import SACCT_FORMAT
from support import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:left out")


def make_cook_job(uuid, submit, **extra_fields):
    resources = [
        {"resource/type": f"resource.type/{resource}", "resource/amount": amount}
        for resource, amount in (("cpus", 2.0), ("mem", 512.0))
    ]
    required_fields = {
        "job/uuid": uuid,
        "job/user": "ann",
        "job/max-retries": 3,
        "job/resource": resources,
    }
    return {**required_fields, "submit-time-ms": submit, "run-time-ms": 9000, **extra_fields}


def format_swf_record(number, submit, run, allocated, requested, estimate, status=1, kb=-1):
    fields = [number, submit, -1, run, allocated, -1, -1, requested, estimate, kb, status, 7]
    return " ".join(map(str, fields + [-1] * 6)) + "\n"


COOK_TRACE = json.dumps(
    [make_cook_job("b", 5, status="lost"), make_cook_job("a", -3, other=1)], indent=1
)
SWF_TRACE = "; MaxProcs: 8\n" + "".join(
    [
        format_swf_record(1, 0, 50, 4, 2, 30, kb=2048),
        format_swf_record(2, 9, 10, 3, -1, 60, status=5),
        format_swf_record(3, 9, 0, 1, 1, 60),
        format_swf_record(4, 9, 10, 1, 1, -1),
        format_swf_record(5, 9, 10, 9, 1, 60),
        format_swf_record(6, 9, 10, -1, -1, 60),
    ]
)
SACCT_TRACE = """\
JobID|User|JobName|Submit|Start|Elapsed|Timelimit|AllocCPUS|NNodes|ReqMem|State
7_1|ann|"a|2024-01-01T00:00:00|2024-01-01T00:01:00|1-00:00:30|2-00:00:00|4|2|2Gn|COMPLETED
7_1.batch||batch|2024-01-01T00:01:00|2024-01-01T00:01:00|1-00:00:30||4|1||COMPLETED
8|bo|b|2024-01-01T00:00:05|2024-01-01T00:00:05|02:03|UNLIMITED|2|1|500Mc|CANCELLED by 5
8|bo|b|2024-01-01T00:09:00|2024-01-01T00:09:00|00:00:01|Partition_Limit|1K|1|1.5G|NODE_FAIL
9|bo|c|2024-01-01T00:00:06|None|00:00:00|10:00|0|1|0?|CANCELLED by 5
10_[1-9]|bo|d|2024-01-01T00:00:07|Unknown|00:00:00|10:00|0|1|1G|PENDING
"""
CSV_TRACE = "job_id,user,submit_time_ms,run_time_ms,cpus,mem\na,ann,5,100,1,\nb,NA,0,200,0.5,64\n"
HOSTS_JSON = json.dumps(
    [{"hostname": "h", "resources": {"cpus": {"*": 4}, "mem": {"*": 99, "x": 1}}}]
)
EDN_CONFIG = """; a comment
{:cycle-step-ms 1000, :shares [{:user "default" :cpus 2 :mem 9.5} {:user "ann" :cpus 8.0}]
 :scheduler-config {:rebalancer-config {:max-preemption 10.0 :dru-scale 1}
                    :task-constraints {:cpus 3} :fenzo-config {:fenzo-scaleback 0.5}}
 :settings {:pools {:schedulers [{:scheduler-config {:fenzo-max-jobs-considered 7}}]}}}
"""
TRACES_BY_FORMAT = {"cook": COOK_TRACE, "swf": SWF_TRACE, "sacct": SACCT_TRACE, "csv": CSV_TRACE}


@pytest.fixture(scope="module")
def write_input(tmp_path_factory):
    path = tmp_path_factory.mktemp("sim") / "input"

    def write_content(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write_content


def test_cooks_json_is_sorted_and_has_its_defaults(write_input):
    columns = ["job_id", "cpus", "mem", "status", "priority", "max_retries", "max_runtime_ms"]
    assert sim.read_trace(write_input(COOK_TRACE))[columns].values.tolist() == [
        ["a", 2, 512, "finished", 50, 3, 604_800_000],
        ["b", 2, 512, "lost", 50, 3, 604_800_000],
    ]


def test_swf_is_filtered_and_exclusions_are_reported(write_input):
    with pytest.warns(UserWarning, match="left out 4 of 6 jobs: 1 with no processors, 1 larger"):
        trace = sim.read_trace(write_input(SWF_TRACE))
    assert trace[["job_id", "user", "run_time_ms", "cpus", "mem", "status"]].values.tolist() == [
        [1, "7", 30_000, 2, 4, "finished"],
        [2, "7", 10_000, 3, 0, "killed"],
    ]
    assert trace.attrs["left_out"]["with no requested time"] == 1


def test_swf_log_without_requested_times_keeps_its_jobs(write_input):
    trace = sim.read_trace(write_input(format_swf_record(1, 0, 1.5, 4, -1, -1)))
    assert (trace.run_time_ms[0], trace.cpus[0], trace.estimate_ms.isna()[0]) == (1500, 4, True)


def test_sacct_units_steps_and_requeues(write_input):
    trace = sim.read_trace(write_input(SACCT_TRACE))
    assert trace[["job_id", "run_time_ms", "cpus", "mem", "status", "name"]].values.tolist() == [
        ["7_1", 86_430_000, 4, 4096, "finished", '"a'],
        ["8", 123_000, 2, 1000, "killed", "b"],
        ["8#2", 1000, 1024, 1536, "lost", "b"],
    ]
    assert trace.submit_time_ms.diff()[1:].tolist() == [5000, 535_000]
    assert trace.estimate_ms.fillna(0).tolist() == [172_800_000, 0, 0]
    assert trace.attrs["left_out"] == {"that have not ended": 1, "that never started": 1}


def test_real_slurm_accounting_is_read_as_a_trace(write_input):
    with SlurmCluster(accounting=True) as cluster:
        for options in ("-Jgood -t5 --mem=100M --wrap=true", "-Jbad -c2 --mem=50M --wrap=false"):
            cluster.run_command("sbatch", "--output=/dev/null", *options.split())

        def read_complete_trace():
            output = cluster.run_command("sacct", "--parsable2", f"--format={SACCT_FORMAT}")
            trace = sim.read_trace(write_input(output))
            # The list avoids the ambiguous truth value of a frame.
            return [trace] if len(trace) == 2 else None

        [trace] = wait_until(read_complete_trace, interval=0.3)
    assert trace[["name", "cpus", "mem", "status"]].values.tolist() == [
        ["good", 1, 100, "finished"],
        ["bad", 2, 50, "failed"],
    ]
    assert trace.estimate_ms[0] == 300_000


@pytest.mark.parametrize("text", TRACES_BY_FORMAT.values(), ids=TRACES_BY_FORMAT)
def test_bom_crlf_and_gzip_do_not_change_the_trace(write_input, text):
    expected_trace = sim.read_trace(write_input(text))
    windows_text = "\ufeff\r\n" + text.replace("\n", "\r\n\r\n")
    for content in (windows_text, gzip.compress(text.encode(), mtime=0)):
        pd.testing.assert_frame_equal(sim.read_trace(write_input(content)), expected_trace)


def test_csv_round_trip_preserves_the_trace(write_input):
    trace = sim.read_trace(write_input(COOK_TRACE))
    pd.testing.assert_frame_equal(sim.read_trace(write_input(trace.to_csv(index=False))), trace)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (COOK_TRACE.replace('"job/uuid": "a",', ""), "job 2: .*job/uuid"),
        (COOK_TRACE.replace("lost", "gone"), r"record 1 \(job b\): status must be one of"),
        (COOK_TRACE.replace('"b"', '"a"'), "record 2 .*job_id must be unique"),
        (COOK_TRACE.replace("9000", "-1"), "record 1 .*run_time_ms must be a number from 0"),
        (COOK_TRACE[:-9], "not a JSON array of jobs"),
        (SWF_TRACE.replace("2 9 -1 10", "2 9 -1 ten"), "line 3: field 4 is not a number"),
        (SWF_TRACE + "7 8\n", "line 8: 2 fields"),
        (SWF_TRACE.replace("\n2 9", "\n1 9"), r"line 3 \(job 1\): job_id must be unique"),
        ("; only a header\n", "contains no jobs"),
        (SACCT_TRACE.replace("02:03", "soon"), "line 4: elapsed must be a duration"),
        (SACCT_TRACE.replace("|d|", "|d|e|"), "line 7: 12 fields, but the header has 11"),
        (SACCT_TRACE.replace("Submit", "Other"), "no Submit column; run sacct"),
        (CSV_TRACE.replace("0.5", "half"), r"line 3 \(job b\): cpus must be a number.*'half'"),
        (gzip.compress(SWF_TRACE.encode(), mtime=0)[:30], "ended before"),
        (SWF_TRACE.encode("utf-16"), "save it as UTF-8"),
        ("hello", "not Cook's JSON, SWF"),
        ("\n", "empty"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_error_identifies_the_invalid_record(write_input, content, message):
    with pytest.raises(sim.SimulationError, match=f"input: .*{message}"):
        sim.read_trace(write_input(content))


def test_frame_is_validated_like_a_file(make_trace):
    trace, hosts = make_trace(("a", "u", 5, 1, 1), ("b", "u", 0, 1, 1)), sim.hosts(1, 1)
    assert sim.simulate(trace, hosts).tasks.job_id.tolist() == ["b", "a"]
    for invalid_trace, message in (
        (trace.assign(cpus=[1, None]), r"row 1 \(job b\): cpus must be"),
        (trace.assign(user=["", "u"]), "user must be non-empty"),
        (trace.assign(run_time_ms=pd.Timedelta(seconds=1)), "must be a plain number"),
        (trace.drop(columns="user"), "a trace requires user"),
    ):
        with pytest.raises(sim.SimulationError, match=message):
            sim.simulate(invalid_trace, hosts)


def test_config_is_read_from_both_fenzo_sections(write_input):
    config = sim.read_config(write_input(EDN_CONFIG))
    shares = {"default": {"cpus": 2, "mem": 9.5}, "ann": {"cpus": 8}}
    assert config == sim.Config(
        1000, shares, max_preemption=10, scaleback=0.5, max_jobs_considered=7, max_cpus=3
    )
    assert (config.get_share("ann", "cpus"), config.get_share("ann", "mem")) == (8, 9.5)
    with pytest.warns(UserWarning, match="did you mean :cycle-step-ms"):
        sim.read_config(write_input("{:cycle-step 5}"))


@pytest.mark.parametrize(
    ("read_file", "content", "message"),
    [
        (sim.read_config, "{:cycle-step-ms 0}", "cycle_step_ms must be an integer from 1"),
        (sim.read_config, "{:shares [{:cpus 1}]}", "requires a user"),
        (sim.read_config, "{:shares\n]}", "not EDN: line 2"),
        (sim.read_config, "[1]", "must be a map"),
        (sim.read_hosts, "[]", "no hosts"),
        (sim.read_hosts, HOSTS_JSON.replace('"cpus"', '"cores"'), "host 1: .*cpus"),
        (sim.read_hosts, HOSTS_JSON[:-1] + "," + HOSTS_JSON[1:], "host 2: hostname must be unique"),
    ],
)
def test_errors_identify_invalid_hosts_and_configs(write_input, read_file, content, message):
    with pytest.raises(sim.SimulationError, match=message):
        read_file(write_input(content))


def test_generator_is_deterministic_and_produces_the_requested_load():
    hosts = sim.hosts(10, 16)
    trace = sim.generate(5000, hosts, load=1.1, users=7, seed=3)
    pd.testing.assert_frame_equal(trace, sim.generate(5000, hosts, load=1.1, users=7, seed=3))
    assert not trace.equals(sim.generate(5000, hosts, load=1.1, users=7, seed=4))
    offered_load = (trace.cpus * trace.run_time_ms).sum() / trace.submit_time_ms.max() / 160
    assert offered_load == pytest.approx(1.1, rel=0.05)
    assert (trace.user.nunique(), trace.cpus.min(), trace.cpus.max()) == (7, 1, 8)


MUTATION_TOKENS = [
    "",
    "-",
    "0",
    "-1",
    "9" * 30,
    "1e999",
    "nan",
    "null",
    '"',
    "|",
    ",",
    ";",
    "\n",
    " ",
    "é",
]
MUTATION_TOKENS += ["[", "]", "{", "}", ":", ".", "#", "\\", "true", "1/0", "²"]
MUTATIONS = st.lists(
    st.tuples(st.integers(0, 1000), st.integers(0, 6), st.sampled_from(MUTATION_TOKENS)),
    min_size=1,
    max_size=3,
)


@pytest.mark.parametrize(
    ("read_file", "text"),
    [(sim.read_trace, text) for text in TRACES_BY_FORMAT.values()]
    + [(sim.read_hosts, HOSTS_JSON), (sim.read_config, EDN_CONFIG)],
    ids=[*TRACES_BY_FORMAT, "hosts", "config"],
)
@settings(max_examples=120)
@given(edits=MUTATIONS)
def test_corrupted_file_is_rejected_or_can_be_simulated(write_input, read_file, text, edits):
    for position, length, token in edits:
        position %= len(text)
        text = text[:position] + token + text[position + length :]
    parsed = None
    with warnings.catch_warnings(), contextlib.suppress(sim.SimulationError):
        warnings.simplefilter("ignore", UserWarning)
        parsed = read_file(write_input(text))
    if parsed is not None and read_file is sim.read_trace:
        result = sim.simulate(parsed, sim.hosts(2, 4), policy="easy")
        assert {*result.tasks.job_id, *result.never_ran.job_id} == set(parsed.job_id)
