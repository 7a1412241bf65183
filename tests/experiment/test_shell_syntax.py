"""Comments, quoting, and text that the parser does not support."""

import subprocess

import pytest

import hpcnb
from hpcnb.experiment.shell_lexer import quote_in_context, strip_comment


@pytest.mark.parametrize(
    "code",
    [
        "echo a#b ${#x} $# $((16#f)) \\# '#' \"a #\"",
        "echo $(echo ' #') `echo \\#`;",
        "if a; then b; fi",
        "case a in a#) ;; esac",
        "((2#1)) && [[ a == b#c ]] >f &",
        "echo a\\ ",
    ],
)
def test_only_the_comment_is_stripped(code):
    assert strip_comment(f"{code} # it's \"") == strip_comment(code) == code


@pytest.mark.parametrize(
    "template", ["{}", "'{}'", '"{}"', '"$(printf %s {})"', "\"$(echo '{}')\""]
)
def test_quoted_value_is_literal(template):
    value, (prefix, suffix) = "a 'b' \"c\" $d `e` \\ ;)", f"printf %s {template}".split("{}")
    command = prefix + quote_in_context(prefix, value) + suffix
    assert subprocess.check_output(["bash", "-c", command], text=True) == value


@pytest.mark.parametrize(
    "command",
    ["for i in a; { false; }", "{ " * 5000 + "true" + "; }" * 5000, "cat <<E\nx"],
    ids=["braces as a loop body", "deep nesting", "unterminated heredoc"],
)
def test_unsupported_bash_is_rejected(working_directory, command):
    with pytest.raises(hpcnb.Error, match=r"a_1: (hpcnb cannot parse|the command is not valid)"):
        hpcnb.submit(hpcnb.sweep("a", command, 1))
