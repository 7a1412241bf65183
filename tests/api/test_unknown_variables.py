"""Variables that nothing defines: rejected at submit, or else reported when they are read."""

from pathlib import Path

import pandas as pd
import pytest

import hpcnb
from hpcnb.errors import CommandError

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize(
    "command",
    [
        "./sim --rate $rtae",
        './sim "${rtae}x" | cat',
        "echo ${rtae%.*}",
        "echo $(echo `echo $rtae`)",
        "echo $(($rtae + 1))",
        "cat <<E\n$rtae\nE",
        "for x in $rtae; do :; done >/dev/null",
        "x=$rtae/$x.txt",
    ],
)
def test_misspelled_parameter_is_rejected_with_a_suggestion(command):
    with pytest.raises(CommandError, match=r"\$rtae .*did you mean \$rate\?") as caught:
        hpcnb.submit(hpcnb.sweep("a_$rate", command, 1, rate=[1, 2]))
    assert caught.value.command == command
    assert not Path("results").exists()


def test_unknown_variable_in_setup_is_rejected():
    with pytest.raises(CommandError, match=r"^setup: \$zzqq .*\$\{zzqq:-\}"):
        hpcnb.submit(hpcnb.sweep("a", "true", 1), setup="cd $zzqq")


def test_legitimate_references_are_accepted_and_run(monkeypatch):
    monkeypatch.setenv("FROM_SHELL", "1")
    commands = [
        "echo $seed $name $FROM_SHELL $RANDOM $HOSTNAME $HPCNB_RUN $1 $# $$ $from_setup",
        "echo a | awk '{print $x}'; bash -c 'echo $x'; echo \\$x $'$x' # $x",
        "cat <<'E'\n$x\nE",
        'echo ${x:-d} ${x+a} ${y:=1} $y ${z:+--z $z}; [ -z "$u" ]; [[ ! $v ]]; test "$w" = ""',
        'if [ -n "$x" ]; then echo $x; fi; case $mode in a) ;; esac',
        "echo $((n + 1)); n=$(($n + 1)); ((m++)) || true; echo $m; let k=1; echo $k",
        "export PATH_LIKE=/a:$PATH_LIKE; OTHER=/a:$OTHER env",
        "read -r a b <<<1; printf -v c x; for d in 1; do echo $a $b $c $d; done",
        "for ((i = 0; i < 1; i++)); do echo $i; done; exec {fd}>x; echo $fd",
        "f() { local x=1; echo $x $late; }; late=1; f; list=(); echo ${list[@]}",
        "export $(echo A=1); echo $A",
    ]
    runs = pd.DataFrame({"name": "a", "seed": range(len(commands)), "command": commands})
    status = hpcnb.wait(hpcnb.submit(runs, setup="from_setup=1"))
    assert set(status["state"]) == {"done"}, status["reason"].tolist()


def test_variable_that_is_unset_at_run_time_fails_the_run_by_name():
    commands = {
        "dir": "source /dev/null; touch $dir./written",
        "SLURM_JOB_ID": "touch $SLURM_JOB_ID./written",
        "depth": "eval :; touch $(echo $depth)./written",
    }
    runs = pd.DataFrame({"name": "a", "seed": range(3), "command": list(commands.values())})
    status = hpcnb.wait(hpcnb.submit(runs))
    assert status["reason"].tolist() == [f"the variable ${x} is not set" for x in commands]
    assert not list(Path().rglob("written"))


def test_optional_parameter_is_empty_but_another_commands_parameter_is_rejected():
    command = 'echo "[$flag${flag%x}]"'
    table = pd.DataFrame({"name": "a", "seed": [1, 2], "command": command, "flag": ["-v", None]})
    runs = pd.concat([table, hpcnb.sweep("b", "echo $flag.", 1, flag=[None])])
    assert hpcnb.logs(hpcnb.wait(hpcnb.submit(runs)))["log"].tolist() == ["[-v-v]", "[]", "."]
    with pytest.raises(CommandError, match=r"c_1: \$flag is not a parameter"):
        hpcnb.submit(pd.concat([runs, hpcnb.sweep("c", "./sim $flag", 1)]))


@pytest.mark.parametrize("operation", [hpcnb.submit, hpcnb.update_runs, hpcnb.debug_run])
def test_run_lists_error_names_the_line(operation):
    runs = hpcnb.parse_runlist("vary rate 1 2\n\n1 a_$rate echo --rate $rtae")
    with pytest.raises(hpcnb.RunlistError, match=r"line 3: .*\$rtae.*did you mean \$rate"):
        operation(runs.query("rate == 2"))
    assert not Path("results").exists()


def test_variables_of_dist_qsub_jobs_have_values(working_directory, monkeypatch):
    monkeypatch.delenv("TMPDIR", raising=False)
    command = (
        "echo $PBS_O_WORKDIR $TARGETDIR/$JOBTARGET $JOBNAME $(($STARTSEED + $PBS_ARRAYID))$LSTRING;"
        " touch $TMPDIR/$PBS_JOBID"
    )
    status = hpcnb.logs(hpcnb.wait(hpcnb.submit(hpcnb.parse_runlist(f"7 a {command}"))))
    assert status["state"].item() == "done"
    assert status["log"].item() == f"{working_directory} {working_directory}/results/a_7 a 7"


def test_finished_run_is_not_checked_again(monkeypatch):
    monkeypatch.setenv("ONLY_ONCE", "1")
    runs = hpcnb.sweep("a", "echo $ONLY_ONCE", 1)
    hpcnb.wait(hpcnb.submit(runs))
    monkeypatch.delenv("ONLY_ONCE")
    status = hpcnb.wait(hpcnb.submit(pd.concat([runs, hpcnb.sweep("b", "true", 1)])))
    assert status["state"].tolist() == ["done", "done"]
