"""The words of a command that may name files, and their roles."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpcnb.experiment.path_words import parse_words


@pytest.mark.parametrize(
    ("command", "text", "expected_role"),
    [
        ("python /a/b.py", "/a/b.py", "INPUT"),
        ("python '/a b/c.py'", "/a b/c.py", "INPUT"),
        (r"python /a\ b/c.py", "/a b/c.py", "INPUT"),
        ("X=1 srun sim", "sim", "PROGRAM"),
        ("sim --config=/a/c.yaml,/a/d.yaml", "/a/d.yaml", "INPUT"),
        ("sim `cat /a/b`", "/a/b", "INPUT"),
        ("diff <(sort /a/b) c", "/a/b", "INPUT"),
        ("tee c < /a/b", "/a/b", "INPUT"),
        ("sim 2>>/a/b", "/a/b", "OUTPUT"),
        ("sim --output-file /a/b", "/a/b", "POSSIBLE_OUTPUT"),
        ("sim --log=/a/b", "/a/b", "POSSIBLE_OUTPUT"),
        ("sim --layout /a/b", "/a/b", "INPUT"),
        ("""python -c "open('/a/b')" """, "/a/b", "POSSIBLE_OUTPUT"),
        ("touch x; cat /a/b", "/a/b", "INPUT"),
        ("x=$(python /a/b.py)", "/a/b.py", "INPUT"),
        ("for f in /a/b; do sim; done", "/a/b", "INPUT"),
        ("cd /a", "/a", "DIRECTORY"),
    ],
)
def test_word_has_its_role(command, text, expected_role):
    assert {word.role.name for word in parse_words(command) if word.text == text} == {expected_role}


@given(st.text("ab/ \n'\"`$()<>|&;=\\#{}", max_size=30))
def test_any_text_yields_words_without_an_error(text):
    assert "/first" in [word.text for word in parse_words(f"cat /first {text}")]
