"""A typo is reported with its line and the likely intent, and what merely resembles one is not."""

import datetime
import re

import numpy as np
import pandas as pd
import pytest

import hpcnb
from hpcnb import RunlistError, parse_runlist, sweep


@pytest.mark.parametrize(
    ("line", "expected_hint"),
    [
        ('vary label "two words', "never closes"),
        ("with a label='two words", "never closes"),
        ('set dest_dir "my results', "never closes"),
        ("vary label \u201ctwo words\u201d", "typographic quote"),
        ("1 .. 3 b echo hi", "did you mean 1..3?"),
        ("1.. 3 b echo hi", "did you mean 1..3?"),
        ("1 ..3 b echo hi", "did you mean 1..3?"),
        ("1...3 b echo hi", "did you mean 1..3?"),
        ("1 to 3 b echo hi", "did you mean 1..3?"),
        ("1 30 mut_$rate ./sim", "did you mean 1..30?"),
        ("1 30 test ./sim", "did you mean 1..30?"),
        ("1 30", "did you mean 1..30?"),
        ("vary rate = 1 2", "`vary rate 1 2`"),
        ("vary rate=1 2", "`vary rate 1 2`"),
        ("set dest_dir = out", "`set dest_dir out`"),
        ("set walltime=4", "`set walltime 4`"),
        ("with a x = 1", "no spaces around ="),
        ("vary rate 0.01,0.1", "`vary rate 0.01 0.1`"),
        ("vary rate 1 2,3", "`vary rate 1 2 3`"),
        ("vary model a,b", "`vary model a b`"),
        ("vary rate [1, 2]", "`vary rate 1 2`"),
        ("vary rate [1 2]", "`vary rate 1 2`"),
        ("vary size 1..5", "only seeds can be a range"),
        ("vary size {1..3}", "is not evaluated"),
        ("vary size range(3)", "is not evaluated"),
        ("vary size $(seq 3)", "is not evaluated"),
        ("vary size in 1 2", "`vary size 1 2`"),
        ("vary size=1,2", "`vary size 1 2`"),
        ("1..3 python sim.py", "`NAME python sim.py`"),
        ("1 b echo $rtae\nvary rate 1 2", "did you mean $rate?"),
        ("1 b echo $rate_$seed\nvary rate 1 2", "did you mean ${rate}_?"),
        ("1 b_$rate_x true\nvary rate 1 2", "as in ${rate}_x"),
        ("vray rate 1 2", "did you mean 'vary'"),
        ("set waltime 4", "did you mean 'walltime'"),
        ("set dest_dri out", "did you mean 'dest_dir'"),
        ("set dest-dir out", "did you mean 'dest_dir'"),
        ("set partition gpu", "did you mean 'queue'"),
        ("set directives --qos=long", "site profile"),
        ("with a waltime=4", "did you mean 'walltime'"),
        ("with a mem=4G", "did you mean 'mem_request'"),
        ("set walltime 4:30", "4:30:00 for hours and minutes"),
        ("set mem_request 4 cows", "such as 4G"),
    ],
)
def test_typo_is_reported_with_its_line_and_the_likely_intent(line, expected_hint):
    with pytest.raises(RunlistError, match=f"line 2: .*{re.escape(expected_hint)}"):
        parse_runlist(f"1 a true\n{line}")


@pytest.mark.parametrize(
    "text",
    [
        "1 100 ./sim --size 100",
        "1 100 bash sim.sh",
        "1..1 30 unknown_program x",
        "200 100 unknown_program x",
        "vary layers 64,32 128,64\n1 a x $layers",
        'vary layers "64,32"\n1 a x $layers',
        "vary file ../a ../b\n1 a x $file",
        "vary word it's\n1 a x $word",
        "set description = Emily's \"runs\n1 a x",
        "set setup export A=1\n1 a x",
        "1 a x $time\nwith a time=4",
        "vary nodes 1 2\n1 a srun -N $nodes x",
        "vary nodes 1 2\n1 a_$nodes ./launch.sh",
    ],
)
@pytest.mark.filterwarnings("error")
def test_valid_line_that_resembles_a_typo_is_accepted(text):
    assert len(parse_runlist(text))


@pytest.mark.parametrize(
    ("key", "value", "expected_value"),
    [
        ("walltime", "4:30:00", 4.5),
        ("walltime", "2-00:00:00", 48),
        ("walltime", "1-12", 36),
        ("walltime", "90min", 1.5),
        ("walltime", "1h 30m", 1.5),
        ("walltime", "1.5 Hours", 1.5),
        ("walltime", "2d", 48),
        ("walltime", datetime.timedelta(minutes=15), 0.25),
        ("walltime", pd.Timedelta("15min"), 0.25),
        ("walltime", np.timedelta64(3600 * 10**9, "ns"), 1),
        ("grace_seconds", "2min", 120),
        ("mem_request", "4G", 4),
        ("mem_request", "512MB", 0.5),
        ("mem_request", "1.5 gib", 1.5),
        ("mem_request", "1T", 1024),
    ],
)
def test_durations_and_sizes_parse_as_people_type_them(key, value, expected_value):
    assert hpcnb.api.parse_settings({key: value}) == {key: expected_value}
    if key != "grace_seconds" and isinstance(value, str):
        assert parse_runlist(f"set {key} {value}\n1 a true")[key].item() == expected_value


@pytest.mark.parametrize(
    ("keyword", "setting"),
    [("partition", "queue"), ("time", "walltime"), ("mem", "mem_request"), ("cpus", "ppn")],
)
def test_other_tools_keywords_get_a_hint(working_directory, keyword, setting):
    with pytest.raises(hpcnb.Error, match=f"did you mean '{setting}'"):
        hpcnb.submit(sweep("a", "true", 1), **{keyword: 4})
    for command in ("true", lambda seed: 1):
        with pytest.raises(hpcnb.Error, match=f"did you mean '{setting}'"):
            sweep("a", command, 1, **{keyword: 4})
    assert sweep("a", f"echo ${keyword}", 1, **{keyword: 4})[keyword].item() == 4


def train_model(seed, learning_rate=0.1):
    return learning_rate


@pytest.mark.parametrize(
    ("command", "axes", "expected_message"),
    [
        (train_model, {"lr": [0.1]}, "does not take lr.*it takes seed, learning_rate"),
        (train_model, {"learning_rat": 1}, "did you mean 'learning_rate'"),
        (lambda nodes: 1, {"nodes": [10, 100]}, "request for that many nodes"),
        (lambda nodes: 1, {"nodes": 10}, "request for that many nodes"),
        ("./graph $nodes", {"nodes": [10, 100]}, "request for that many nodes"),
        ("./fit $feature", {"feature": ["age"]}, "feature is a setting"),
        ("true", {"directives": ["--qos=long"]}, "site profile"),
        (lambda **options: 1, {"directives": "--qos=long"}, "site profile"),
    ],
)
def test_axis_that_would_not_act_as_a_parameter_is_rejected(command, axes, expected_message):
    with pytest.raises(hpcnb.Error, match=expected_message):
        sweep("a", command, 1, **axes)


def test_misspelt_column_is_rejected_but_a_label_is_not(working_directory):
    frame = pd.DataFrame({"name": ["a", "b"], "seed": 1, "command": train_model})
    with pytest.raises(hpcnb.Error, match=r"same call: train_model does not take lr"):
        hpcnb.submit(frame.assign(lr=[0.1, 0.01]))
    with pytest.raises(hpcnb.Error, match="did you mean 'walltime'"):
        hpcnb.submit(frame.assign(waltime=4))
    labelled_frame = frame.assign(learning_rate=[1, 2], time=["am", "pm"], features="x")
    assert len(hpcnb.submit(labelled_frame, dry_run=True)) == 2


def test_huge_inputs_get_the_limit_in_their_message():
    names = [f"x{index}" for index in range(5000)]
    text = "".join(f"vary {name} 1 2 3 4 5 6 7 8 9 10\n" for name in names)
    for build_experiment in (
        lambda: sweep("a", "true", range(10**30)),
        lambda: sweep("a", "true", 1, x=range(10**5000)),
        lambda: sweep("a", "true", 1, **dict.fromkeys(names, range(10))),
        lambda: parse_runlist(f"{text}1 a echo ${' $'.join(names)}"),
    ):
        with pytest.raises(hpcnb.Error, match="the limit is 2,000,000"):
            build_experiment()


@pytest.mark.parametrize(
    ("dependency", "expected_term"), [("a_*", "a_*"), ("a_$x", "a_7"), ("c", "c_*")]
)
def test_many_children_share_one_term_for_many_parents(dependency, expected_term):
    values = " ".join(map(str, range(200)))
    runs = "1 a_$x true\n1 b_$x true\n1 c echo $x"
    frame = parse_runlist(f"vary x {values}\n{runs}\nafter b_* {dependency}")
    assert frame.loc["b_7_1", "after"] == expected_term


@pytest.mark.parametrize(
    ("function", "axes"),
    [
        (lambda seed, retries=0: retries, {"retries": [1, 3]}),
        (lambda seed, retries=0: retries, {"retries": 3}),
        (lambda seed, backend="numpy": backend, {"backend": ["numpy", "torch"]}),
        (lambda seed, **options: options, {"queue": ["fifo", "lifo"]}),
    ],
)
def test_setting_that_a_function_would_not_receive_is_rejected(function, axes):
    with pytest.raises(hpcnb.Error, match=r"the function would not receive it.*rename it"):
        sweep("a", function, 1, **axes)


@pytest.mark.parametrize(
    ("command", "expected_hint"),
    [
        ("echo $SEED", "did you mean $seed?"),
        ("echo $seed_1.txt", "did you mean ${seed}_1?"),
        ("if true; then echo; done", "not valid bash"),
    ],
)
def test_submit_reports_a_command_with_its_line(working_directory, command, expected_hint):
    with pytest.raises(RunlistError, match=f"line 2: .*{re.escape(expected_hint)}"):
        hpcnb.submit(parse_runlist(f"1 a true\n1 b {command}"))


def test_scheduler_directive_in_a_run_list_warns():
    with pytest.warns(UserWarning, match="line 1: #SBATCH is a comment"):
        parse_runlist("#SBATCH --time=1:00:00\n1 a true")
