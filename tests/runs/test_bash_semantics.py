"""A command with its checks does what it does in plain bash, and its failed steps are recorded."""

import pytest

from hpcnb.experiment.shell import add_checks, is_plain_command

SOURCED_FILES = {
    "env.sh": "type -t absent\nactivate() { grep -q x /dev/null; false | cat; READY=1; }\n",
    "failing.sh": "echo a; false\n",
    "saving.sh": "save() { sh -c 'exit 85'; echo after; }\n",
}
SUCCEEDING_COMMANDS = [
    ": x; echo a b | cat; echo $_; echo c d; echo $_ && echo $_",
    "! false | true; echo $? ${PIPESTATUS[*]}",
    "false | true || echo handler; echo ${PIPESTATUS[*]}",
    "if (exit 3) | (exit 4); then :; else echo $? ${PIPESTATUS[*]}; fi",
    "set -o pipefail; if false | true; then echo a; else echo b; fi",
    "set -eu; yes | head -1; true & wait; x=$(echo a | cat); echo $x",
    "set -x; echo a; true && : b",
    "{ yes; true; } | head -1; head -1 <(yes); yes | head -1 & wait",
    "sleep 9 & sleep 0.1; kill $!; wait $! 2>/dev/null || echo $?",
    "{ (sleep 9) & kill $!; wait; sleep 9 | cat & kill %%; wait; } 2>/dev/null",
    "sh -c 'echo $$ >pid' | sh -c 'cat; echo $$ >pid' & wait; [ $! = $(cat pid) ] && echo same",
    "(exit 3) & wait $! || echo $?; false & wait %% || echo $?; wait",
    "sleep 0.2 & disown; wait; echo $?",
    "trap 'echo signal' USR1; (sleep 0.1; kill -USR1 $$; sleep 0.3) & wait || echo $?; wait",
    "true & (true & wait); builtin wait; echo $?",
    "trap 'echo exit $?' EXIT; true & wait",
    "trap 'echo term; exit 0' TERM; kill $$; echo unreached",
    "f() { false; echo a; }; if f; then f || true; fi; ! f; g=f; $g || true",
    'f() { echo "$1" | cat; }; export -f f; $BASH -c "f a"',
    'f() { echo "$1" | cat; }; bash -c "$(declare -f f); f a"',
    "source env.sh; activate; . ./env.sh; echo $READY",
    'eval "$(cat env.sh | tail -1)"; activate; echo $READY',
    "cat <<A <<-B | cat; echo c\n$seed `echo a | cat`\nA\n\t$(echo b; echo $seed)\n\tB\necho d",
    "if true; then cat <<E\nfi # it's\nE\n# fi\nfi | cat",
    "x=$(cat <<E\nit's $seed\nE\n); echo $x",
    'echo `echo \\`echo a\\` \'\\\\\'` "`echo \\"b  c\\"`"',
    "( (echo a; echo b) ); ((1)); ( ( echo c ) | cat )",
    "for ((;;)); do break; done; for i do :; done; select x in a; do :; done 2>&- >&- || true",
    "shopt -s extglob expand_aliases\nalias say=echo\nsay @(env|x).sh",
    "</dev/null 2>&1 cat && >a.txt echo a &&\n  # comment\n  &>b.txt echo b",
    "function f { echo a; } >a.txt && f; exec 3>b.txt; echo b >&3",
    "{ ! time false; time -p true | cat && time { true; }; } 2>/dev/null",
    "i=0; while read -r x; do ((i++)); done <<<a; echo $i",
    "echo é && echo 'ü' | cat # é",
    "echo a \\\n  b && \\\n  echo c",
    'echo ${HOME%x} "${#HOME}" ${HOME:0:1}a "${absent:-$HOME}" ${absent+$absent} {$HOME,b}',
    "a=(); a+=(1 $seed); echo ${a[@]} ${a[1]} $((n + 1))",
    'echo $(case x in y) echo a;; x) echo b | cat;; esac) "$(case x in x) echo c;; esac)"',
    "x=$(cat <<E; echo b\na\nE\n); echo $x $(cat <<E | cat\nc\nE\n)",
    "cat <(cat <<E | cat\na\nE\n) <(cat <<'E' && echo c\nb\nE\necho d\n)",
    "x=$(if cat <<E | cat; then echo b; fi\na\nE\nfor i in 1; do cat <<E\nc\nE\ndone); echo $x",
    'f=env.sh; echo "$(<env.sh)" `<env.sh` $(< $f)',
    "[[ ab =~ ^(a)(b|$HOME|$(echo c))$ ]]; true | true; echo ${BASH_REMATCH[1]}",
    "# only a comment",
]
FAILING_COMMANDS = [
    "false | true; echo $? ${PIPESTATUS[*]}",
    "(exit 3); echo $? ${PIPESTATUS[*]} $HOME",
    "false | cat && echo a",
    "false | cat || exit 1",
    "false | cat | cat & wait; echo $?",
    "{ false; echo a; } | cat & wait",
    "true && false | cat & wait",
    "(false & wait); true",
    "(false & sleep 0.2); true",
    "false & sleep 0.2; exit 0",
    "false & sleep 0.2; exec true",
    "trap 'echo exit' EXIT; false & sleep 0.2",
    "false & p=$!; true & wait $p $!",
    "trap 'echo $? $BASH_COMMAND' ERR; false; true && false; false && true; echo $?",
    "trap 'echo error' ERR; f() { false; true; }; f; (false; true)",
    "set -E; trap 'exit 0' ERR; f() { false; true; }; f",
    "trap 'exit 0' ERR; false",
    "trap - ERR; false; true",
    "set -e; trap 'exit 0' EXIT; false",
    "set -e; false && true; echo a; f() { false; echo b; }; f",
    "echo $(false; echo a)",
    "x=$(false | cat); echo $?",
    "cat <(false; echo a)",
    "cat <<E\n$(false)\nE",
    "{ false; echo a; } && echo b",
    'f() { false; true; }; export -f f; $BASH -c "f"',
    "source failing.sh; true",
    "source env.sh; f() { return 2; }; f; true",
    "exec 2>&-; { echo a; } >/absent/x; true",
    "exec 2>&-\necho $((1 / 0)); echo a\necho b",
    "case a in a) false;; esac; until true; do :; done",
    "case a in a) false | cat\nesac",
]


@pytest.mark.parametrize("command", SUCCEEDING_COMMANDS + FAILING_COMMANDS)
def test_command_matches_plain_bash(run_script, command):
    expected = run_script(command, is_checked=False, files=SOURCED_FILES)
    result = run_script(command, files=SOURCED_FILES)
    assert result[:3] == expected[:3]
    assert result.is_failed == (command in FAILING_COMMANDS), result.failed_steps


@pytest.mark.parametrize(
    "template",
    [
        "{}",
        "{} | cat",
        "{} || true",
        "{} && true",
        "if {}; then :; fi",
        "({}; echo after)",
        "x=$({})",
        "{} & wait",
        "{} | cat & wait",
        "f() {{ {}; echo after; }}; f",
        'eval "{}; echo after"',
        "source saving.sh; save",
        "trap 'true' ERR; {}",
    ],
)
def test_checkpoint_status_is_recorded_as_a_request_to_continue(run_script, template):
    result = run_script(template.format("sh -c 'exit 85'") + "; true", files=SOURCED_FILES)
    assert {status for status, _ in result.failed_steps} == {85}
    assert "after" not in result.output


@pytest.mark.parametrize(
    ("setup", "command", "is_failed"),
    [
        ("source env.sh; activate", "test $READY = 1", False),
        ("source failing.sh", "touch started.txt", True),
        ("f() { false; true; }", "f || true", False),
        ("f() { false; true; }", "f", True),
        ("if false; then flag=-x; fi", "echo $flag", False),
    ],
)
def test_setup_shares_the_shell_of_the_command(run_script, setup, command, is_failed):
    result = run_script(command, setup=setup, files=SOURCED_FILES)
    assert (result.is_failed, result.files) == (is_failed, {})


@pytest.mark.parametrize(
    "command",
    [
        "touch $dir/a.txt a.txt",
        'touch "${dir%/}"a.txt',
        "touch $(echo $dir)a.txt",
        "(touch `echo $dir`a.txt)",
        "f() { echo $dir; }; touch $(f)a.txt",
        "touch ${absent:-$dir}a.txt || true",
        "tee a.txt <<E\n$dir\nE",
    ],
)
def test_unset_variable_fails_before_its_step(run_script, command):
    result = run_script(f"source env.sh; {command}", files=SOURCED_FILES)
    assert result.failed_steps[0] == (1, "!the variable $dir is not set")
    assert not result.files


@pytest.mark.parametrize("command", ["./sim -s $seed ${rate}x >out_$n.csv", "a=b", "module load x"])
def test_plain_command_gets_the_checks_of_the_parser(command):
    assert is_plain_command(command) == ("=" not in command)
    parsed, plain = add_checks(f"{command} ", "true"), add_checks(command, "true")
    assert (parsed.text.strip(), {*parsed.required_names}) == (plain.text, {*plain.required_names})
