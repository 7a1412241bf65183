"""Shell scripts that replace a scheduler's commands, and print recorded or documented output."""

import os
import shlex


class FakeCommands:
    """A directory of fake commands, which record every call."""

    def __init__(self, directory):
        self.directory = directory
        self._call_log = directory / "calls"
        directory.mkdir()

    def write_script(self, program, body):
        path = self.directory / program
        call_log = shlex.quote(str(self._call_log))
        path.write_text(f'#!/bin/sh\necho {program} "$@" >>{call_log}\n{body}\n')
        path.chmod(0o755)

    def set_output(self, program, stdout="", stderr="", exit_status=0):
        body = f"printf %s {shlex.quote(stdout)}; printf %s {shlex.quote(stderr)} >&2"
        self.write_script(program, f"{body}; exit {exit_status}")

    def read_calls(self):
        return self._call_log.read_text().splitlines()

    def create_backend(self, backend_class):
        return backend_class({"PATH": os.defpath}, str(self.directory))
