import random
import time
import warnings

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hpcnb
from hpcnb import RunlistError, parse_runlist
from hpcnb.experiment.frame import read_rows

CANONICAL_RUNLIST = (
    "set walltime 0.5\nset dest_dir my results\n\n1..2 a echo $seed\n5 b echo 'x # y'\n"
)


def test_runlist_is_a_plain_frame_with_one_row_per_run():
    frame = parse_runlist(
        "set walltime 4\nvary rate 0.01 0.1\n1..30 mut_$rate ./evolve $seed $rate\n"
        "0 report python report.py ..\nafter report mut_*\n"
    )
    assert type(frame) is pd.DataFrame and not frame.attrs and frame.index.name == "run"
    assert len(frame) == 61 and frame["rate"].dtype == float
    assert frame.loc["mut_0.1_30", ["name", "seed", "rate"]].tolist() == ["mut_0.1", 30, 0.1]
    assert frame.loc["mut_0.1_30", "command"] == "./evolve $seed $rate"
    assert frame.loc["report_0", "after"] == "mut_0.01 mut_0.1"
    assert set(frame["walltime"]) == {4} and set(frame["dest_dir"]) == {"results"}


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_RUNLIST.replace("\n", "\r\n"),
        CANONICAL_RUNLIST.replace("\n", "\r"),
        "\ufeff" + CANONICAL_RUNLIST,
        CANONICAL_RUNLIST.rstrip("\n"),
        CANONICAL_RUNLIST.replace("\n", "  \t\n\n"),
        CANONICAL_RUNLIST.replace("set walltime ", "SET\tWallTime   ").replace(
            "1..2 a ", "  1..2\ta\t\t"
        ),
        CANONICAL_RUNLIST.replace("5 b", "5..5 b"),
        CANONICAL_RUNLIST.replace("\n", " # it's a comment\n"),
        CANONICAL_RUNLIST.replace("my results", '"my results"'),
        "#set walltime 9\n# 1 c true\nset walltime 7\n" + CANONICAL_RUNLIST,
        "set description Emily's runs\nset freq_email x\nset priority 1\nset max_cpus 9\n"
        + CANONICAL_RUNLIST,
    ],
)
@pytest.mark.filterwarnings("error")
def test_formatting_variants_parse_to_the_same_frame(text, tmp_path):
    (tmp_path / "run_list").write_bytes(text.encode())
    pd.testing.assert_frame_equal(
        hpcnb.read_runlist(tmp_path / "run_list"), parse_runlist(CANONICAL_RUNLIST)
    )


@pytest.mark.parametrize(
    "command",
    ["echo ${#x} a#b", 'echo "a # b" \\# c', "echo $(echo ')' \"#\") `echo '#'`", "echo $'\\' #'"],
)
def test_comments_follow_bash_rules(command):
    assert parse_runlist(f"1 a {command} # gone")["command"].item() == command


def test_unusual_names_and_seeds_are_accepted():
    long_name = "9.x-" + "n" * 66
    frame = parse_runlist(f"0 {long_name} a\n0..199 b_ a\n0 c_12 a\n1 d one\n2 d two")
    assert {f"{long_name}_0", "b__199", "c_12_0"} < set(frame.index)
    assert frame["command"][["d_1", "d_2"]].tolist() == ["one", "two"]


@pytest.mark.parametrize(
    ("line", "expected_cause"),
    [
        ("set walltime", "no value"),
        ("set walltime # 4", "no value"),
        ("set walltime four", "number of hours"),
        ("set queue a b", "one word"),
        ("set max_queue 3", "from 4"),
        ("1..3 lonely", "no command"),
        ("1..3 lonely # ./run", "no command"),
        ("\x1b[Aset email a@b", "control character"),
        ("10..5 b true", "backwards"),
        ("1-5 b true", "seeds such as"),
        ("1 a again", "already on line 1"),
        ("1 ../b true", "dest_dir"),
        ("1 /tmp/b true", "dest_dir"),
        ("1 b echo 'open", "never closes"),
        ("1 b_$rate true", "not an axis"),
        ("vary seed 1 2", "can't be a parameter"),
        ("vary PATH 1 2", "reserved shell variable"),
        ("vary x 1, 2", "not commas"),
        ("vary x 1 1", "twice"),
        ("after a nobody", "no run is named 'nobody'"),
        ("after a a", "cycle"),
        ("1..99999999999 b true", "2,000,000"),
    ],
)
def test_invalid_line_is_reported_with_number_and_cause(line, expected_cause):
    with pytest.raises(RunlistError, match=f"line 3: .*{expected_cause}") as error:
        parse_runlist(f"1 a true\n\n{line}\n2 z true")
    assert error.value.line == 3 and isinstance(error.value, hpcnb.Error)


def test_product_above_the_run_limit_is_rejected_before_expansion():
    axes = "".join(f"vary {axis} {' '.join(map(str, range(1000)))}\n" for axis in "xyzw")
    start_time = time.process_time()
    with pytest.raises(RunlistError, match="line 5"):
        parse_runlist(axes + "1 a echo $x $y $z $w")
    assert time.process_time() - start_time < 5  # the product has 10**12 runs


def test_unknown_key_warns_with_a_suggestion():
    with pytest.warns(
        UserWarning, match=r"line 1: .*'descriptoin'.*did you mean 'description'"
    ) as records:
        assert "descriptoin" not in parse_runlist("set descriptoin x\n1 a true").columns
    assert records[0].filename == __file__


def test_runlist_without_runs_is_an_empty_frame():
    frame = parse_runlist("set walltime 4\n# 1 a true\n")
    assert frame.empty and list(frame.columns) == ["name", "seed", "command"]


def test_vary_expands_only_lines_that_reference_the_axis():
    frame = parse_runlist("1 a_$n_$k x\n1 b x $((n + 1))\n1 c x $nn\nvary n 1 2\nvary k u 'v w'")
    assert list(frame["name"][:2]) == ["a_1_u", "a_1_v-w-" + frame["name"].iloc[1][-8:]]
    assert list(frame["name"][4:]) == ["b_n-1", "b_n-2", "c"]
    assert frame["n"].dtype == "Int64" and frame["k"].iloc[1] == "v w"


def test_numeric_literals_are_preserved_and_labels_remain_strings():
    frame = parse_runlist("vary r 1e-3 1.0\nvary v 3.1 3.10\nvary c 007\n1 a_$r x $v $c")
    assert frame.iloc[1][["r", "v", "c", "as_typed"]].tolist() == [0.001, "3.10", "007", "r=1e-3"]


def test_after_matches_seeds_and_axis_values():
    frame = parse_runlist(
        "vary r 1 2\n1..2 sim_$r x\n1..2 plot_$r x\n0 all x\n"
        "after plot_$r sim_$r[seed]\nafter all *"
    )
    assert frame["after"]["plot_2_1"] == "sim_2[seed]"
    assert frame["after"]["all_0"] == "sim_1 sim_2 plot_1 plot_2"
    with pytest.raises(RunlistError, match=r"line 3: .*a has no seed 2"):
        parse_runlist("1 a x\n1..2 b x\nafter b a[seed]")


def test_invalid_utf8_is_reported_with_file_and_line(tmp_path):
    (tmp_path / "list").write_bytes("1 a x\n1 b é".encode("latin-1"))
    with pytest.raises(RunlistError, match=r"list: line 2: .*UTF-8"):
        hpcnb.read_runlist(tmp_path / "list")


text_strategy = st.text(
    st.characters(exclude_categories=["Cs"], exclude_characters="\0"), max_size=8
)
value_strategy = st.one_of(st.none(), st.integers(-(10**15), 10**15), st.booleans(), text_strategy,
                   st.floats(allow_nan=False, allow_infinity=False))  # fmt: skip
row_strategy = st.fixed_dictionaries({
    "name": st.sampled_from(["a", "b_1", "7.x-", "é", "set"]),
    "seed": st.integers(0, 6),
    "command": st.sampled_from(["true", "echo \"$x\" '#' ${#y}; a | b", "time ./x\t--seed $seed"]),
    "x": value_strategy,
    "y": value_strategy,
    "walltime": st.sampled_from([None, 0.5, 4]),
    "setup": st.sampled_from([None, "module load a # b\nexport C='d'"]),
    "dest_dir": st.sampled_from(["results", "my #1 'dir'"]),
})  # fmt: skip


@settings(max_examples=150)
@given(
    st.lists(
        row_strategy, unique_by=lambda row: (row["name"], row["seed"]), min_size=1, max_size=12
    )
)
def test_any_frame_round_trips_through_a_runlist(tmp_path_factory, rows):
    frame, path = pd.DataFrame(rows, dtype=object), tmp_path_factory.getbasetemp() / "round_trip"
    hpcnb.write_runlist(frame, path)

    def summarize_rows(frame):
        return [
            (row.run, row.command, row.parameters, dict(row.settings)) for row in read_rows(frame)
        ]

    assert summarize_rows(hpcnb.read_runlist(path)) == summarize_rows(frame)


def test_parsed_runlist_and_its_subset_round_trip(tmp_path):
    frame = parse_runlist("set ppn 2\nvary r 0.10 2\n1..9 s_$r x $r\n0 z y\nafter z s_*")
    for subset in (frame, frame.query("seed != 4")):
        hpcnb.write_runlist(subset, tmp_path / "list")
        pd.testing.assert_frame_equal(
            hpcnb.read_runlist(tmp_path / "list"), subset, check_like=True
        )


@pytest.mark.parametrize("command", ["a\n1 b rm", "a # b", print])
def test_unrepresentable_command_is_rejected_before_writing(tmp_path, command):
    with pytest.raises(hpcnb.Error, match="a_1: a run list cannot represent"):
        hpcnb.write_runlist(hpcnb.sweep("a", command, 1), tmp_path / "list")
    assert not (tmp_path / "list").exists()


def test_fuzzed_text_raises_only_runlist_errors():
    fragments = """set vary after with SET walltime ppn pack queue checkpoint_signal x y a a_1 b $x
        ${y} $seed 1 0..3 .. 1e999 -1 nan 9999999999999999999 1..9999999999999999999 [seed] a[1]
        * [ ] # ' " ` \\ $( ) (( { } << | & ; = x=1 after=q x="\\ud800" \0 \x1b é ² \ud800
        \ue0000\ue001 {{ }}""".split()  # noqa: SIM905
    rng, parsed_count = random.Random(1), 0
    line_prefixes = ["1 a ", "0..3 b$x ", "set ", "vary x ", "after a ", "with a ", ""]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(4000):
            lines = [
                rng.choice(line_prefixes)
                + "".join(
                    rng.choice(fragments) + rng.choice(["", " ", " "])
                    for _ in range(rng.randrange(5))
                )
                for _ in range(rng.randrange(1, 3))
            ]
            try:
                parse_runlist("\n".join(["7 a x $x", *lines]))
                parsed_count += 1
            except RunlistError as error:
                assert error.line
    assert parsed_count > 200
