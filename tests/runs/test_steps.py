"""Detection of failed steps in a run's command, with real bash."""

from pathlib import Path

import pandas as pd
import pytest

import hpcnb

# The command, its expected output, and the expected part of `reason` if the run fails.
STEP_CASES = [
    ("echo a; false; echo b", "a b", "`false` exited with status 1"),
    ("false || true; echo b", "b", None),
    ("(exit 3) | cat; echo b", "b", "`(exit 3) | cat` exited with status 3"),
    ("false | cat || true", "", None),
    ("yes | head -1 && echo b", "y b", None),
    ("cd nowhere 2>/dev/null && echo a; echo b", "b", "`cd nowhere 2>/dev/null && echo a`"),
    ("for i in 1 2; do [ $i = 2 ] && echo $i; done", "2", "`[ $i = 2 ] && echo $i`"),
    ("if false && true; then echo a; elif false | cat; then :; else echo b; fi", "", None),
    ("for i in 1 2 3; do [ $i = 2 ] && continue; echo $i; done >/dev/stdout", "1 3", None),
    ("f() { [[ $1 ]] && grep -q x /dev/null && return; echo a; }; f b", "a", None),
    ("false && exit; echo a", "a", "`false && exit`"),
    ("let i=0; let i++; echo $i", "1", None),
    ("! false | false; echo a", "a", None),
    ("false; exit 0", "", "`false`"),
    ("false; exec echo a", "a", "`false`"),
    ("(false; echo a); echo b", "a b", "`false`"),
    ("x=$(false) || true; i=0; ((i++)); echo $i", "1", None),
    ("f() { false && true; echo a; }; f", "a", "`false && true`"),
    ("function f { echo a | cat; }; f && echo b", "a b", None),
    ("case a in a|b) echo a && echo b;; (c) false | cat;; esac | cat", "a b", None),
    ("[[ a && ( b || c ) ]] && echo a 2>&1 >|/dev/stdout |& cat", "a", None),
    ("cat <<E | cat &&\nit's; a && b\nE\necho c # | '", "it's; a && b c", None),
    ("false | cat; echo ${PIPESTATUS[0]}", "1", "`false | cat`"),
    ("{ time echo a | cat; } 2>/dev/null; cat <(echo b | cat)", "a b", None),
    ("(sleep 0.1; exit 4) & echo a; wait", "a", "a background job"),
    ("sh -c 'exit 4' & sleep 0.2; true & wait", "", "a background job"),
    ("nosuch 2>/dev/null & sleep 0.3", "", "a background job"),
    ("false & wait $! || true; (echo a & wait); wait", "a", None),
    ("sleep 60 & kill $!", "", None),
    ("sleep 60 & echo a", "a", "left `sleep` running"),
    ("nosuchprogram 2>/dev/null", "", "(not found)"),
    ("exit 7", "", "the command exited with status 7"),
    ("kill -SEGV $$", "", "killed by SIGSEGV"),
    ("cd /; rm -f $HPCNB_RUN_DIR/*.sh; false; true", "", "`false`"),
    ("if ls /absent 2>&1 | grep -q absent; then echo yes; else echo no; fi", "yes", None),
    ("false | cat & wait", "", "`false` exited with status 1"),
    ("trap 'echo oh' ERR; false; true", "oh", "`false` exited with status 1"),
    ("set -e; echo a; ls /absent 2>/dev/null; echo b", "a", "`ls /absent"),
    ("eval 'false; echo a'", "a", "`false`"),
    ("echo $((seed + 1)) ${seed}x $name", None, None),
]


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    commands = [command for command, _, _ in STEP_CASES]
    runs = pd.DataFrame({"name": "c", "seed": range(len(STEP_CASES)), "command": commands})
    runs = hpcnb.submit(runs, "local", dest_dir=tmp_path_factory.mktemp("steps"), slots=4)
    return hpcnb.logs(hpcnb.wait(runs, 60))


@pytest.mark.parametrize(
    ("seed", "case"), list(enumerate(STEP_CASES)), ids=[case[0] for case in STEP_CASES]
)
def test_all_steps_execute_and_a_failed_step_is_named(outcomes, seed, case):
    _, expected_output, expected_reason = case
    outcome = outcomes.iloc[seed]
    if expected_output is None:
        expected_output = f"{seed + 1} {seed}x c"
    assert " ".join(outcome["log"].split()) == expected_output
    assert outcome["state"] == ("failed" if expected_reason else "done")
    assert (expected_reason or "") in outcome["reason"]


def test_parameter_values_are_not_evaluated_by_the_shell(working_directory):
    values = ["$(touch x)", "`touch x`", "'; touch x; '", 'a\n"b" \\', "é %s"]
    runs = hpcnb.sweep("p", 'printf %s "$v"', 1, v=values)
    status = hpcnb.wait(hpcnb.submit(runs))
    assert [Path(path, "run.log").read_text() for path in status["path"]] == values
    assert not list(working_directory.rglob("x"))


def test_setup_precedes_the_command_and_its_failure_fails_the_run(working_directory, monkeypatch):
    monkeypatch.setenv("BASH_FUNC_module%%", '() { [ "$2" = gcc ] && export CC=$2; }')
    runs = pd.DataFrame({"name": ["a", "b"], "seed": 1, "command": "echo $CC"})
    runs["setup"] = ["module load gcc", "module load nothing"]
    status = hpcnb.logs(hpcnb.wait(hpcnb.submit(runs)))
    assert status[["state", "log"]].to_numpy().tolist() == [["done", "gcc"], ["failed", ""]]


def test_syntax_error_is_rejected_before_dest_dir_is_created(working_directory):
    with pytest.raises(hpcnb.Error, match=r"b_1: .*not valid bash"):
        hpcnb.submit(hpcnb.parse_runlist("1 a true\n1 b if true; then echo\n1 c true"))
    assert not Path("results").exists()


def test_script_stored_by_an_earlier_version_is_recomputed(working_directory, monkeypatch):
    scripts = {
        "false | cat": "{ false | cat; hpcnb_step 'false | cat' \"${PIPESTATUS[@]}\"; }",
        "false || true & wait": 'false || hpcnb_or $? || true & hpcnb_jobs+=" $! "; wait',
    }
    monkeypatch.setattr("hpcnb.service.planning.build_checked_scripts", lambda *_: scripts)
    runs = pd.DataFrame({"name": "a", "seed": [1, 2], "command": list(scripts)})
    status = hpcnb.logs(hpcnb.wait(hpcnb.submit(runs)))
    assert status[["state", "log"]].to_numpy().tolist() == [["failed", ""], ["done", ""]]
