"""Generated commands, compared with plain bash and with a model of the documented verdict."""

import random
from typing import NamedTuple

import pytest

OPTIONS = ["", "", "set -o pipefail", "set -u", "trap 'echo error $?' ERR", "trap 'echo $?' EXIT"]


class Node(NamedTuple):
    """A command that can be a pipeline's stage, and what happens whenever it runs."""

    text: str
    status: int
    has_failed_step: bool


class CommandGenerator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.option = self.random.choice(OPTIONS)
        self.function_count = 0

    def generate_leaf(self):
        number = self.random.randrange(2, 80)
        text, status = self.random.choice(
            [
                ("false", 1),
                (f"sh -c 'exit {number}'", number),
                ("[[ a == b ]]", 1),
                ("true", 0),
                (f"echo {number} '&&|;#' é", 0),
                (f"echo $seed >>{number}.txt", 0),
                ('echo "${HOME%x}" ${absent-}', 0),
                ("cat <<<$seed", 0),
            ]
        )
        return Node(text, status, status != 0)

    def generate_node(self, depth):
        if not depth:
            return self.generate_leaf()
        first, second = (self.generate_node(self.random.randrange(depth)) for _ in range(2))
        a, b, is_true = first.text, second.text, first.status == 0
        self.function_count += 1
        name, either = f"f{self.function_count}", first.has_failed_step or second.has_failed_step
        pipe_status = second.status or (first.status if "pipefail" in self.option else 0)
        pipeline = f"{a} | {{ cat; {b}; }}"
        # A subshell or a function is itself a step, which fails with its status.
        is_call_failed = first.has_failed_step or not is_true
        is_pipeline_failed = either or bool(first.status or second.status)
        text, status, has_failed_step = self.random.choice(
            [
                (f"{a}; {b}", second.status, either),
                (f"{a} # ';\n{b}", second.status, either),
                (f"{a}; echo $?", 0, first.has_failed_step),
                (f"echo x y; {self.generate_leaf().text} || echo $? $_; {b}", *second[1:]),
                (f"{a} && {b}", first.status or second.status, either if is_true else first[2]),
                (f"{a} ||\n{b}", 0 if is_true else second.status, not is_true and second[2]),
                (f"! {a}", int(is_true), False),
                (pipeline, pipe_status, is_pipeline_failed),
                (f"{pipeline}; echo $? ${{PIPESTATUS[*]}}", 0, is_pipeline_failed),
                (f"{pipeline} & wait", 0, is_pipeline_failed),
                (f"if {pipeline}; then echo y; else echo n; fi", 0, False),
                (f"if {a}; then {b}; fi", *(second[1:] if is_true else (0, False))),
                (f"while {a}; do {b}; break; done", 0, is_true and second.has_failed_step),
                (f"for i in 1 2\ndo {a}; done", *first[1:]),
                (f"case x in (y|x) {a};; (*) {b};; esac", *first[1:]),
                (f"( {a} )", first.status, is_call_failed),
                (f'x=$( {a} ); echo "$x"', 0, is_call_failed),
                (f"{name}() {{ {a}; }}; {name}", first.status, is_call_failed),
                (f"{a} & wait; {b}", second.status, is_call_failed or second.has_failed_step),
            ]
        )
        return Node(f"{{ {text}; }}", status, has_failed_step)


@pytest.mark.parametrize("first_seed", range(0, 300, 100))
def test_generated_command_matches_bash_and_the_model(run_script, first_seed):
    for seed in range(first_seed, first_seed + 100):
        generator = CommandGenerator(seed)
        node = generator.generate_node(4)
        command = f"{generator.option}\n{node.text}"
        result, expected = run_script(command), run_script(command, is_checked=False)
        assert result[:3] == expected[:3], command
        assert result.exit_status == node.status, command
        assert result.is_failed == bool(node.has_failed_step or node.status), command
        if seed % 3 == 0:
            command = f"set -e; {command}"
            assert run_script(command)[:3] == run_script(command, is_checked=False)[:3], command
