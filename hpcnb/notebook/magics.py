"""`%%runlist` and `%runlist`."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from IPython.core import magic_arguments
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_cell_magic, magics_class, no_var_expand
from traitlets import Unicode

from hpcnb import api
from hpcnb.errors import Error

FIRST_BODY_LINE = 2  # errors use the editor's line numbers, in which the magic is line 1


@magics_class
class RunlistMagics(Magics):
    """The `%%runlist` and `%runlist` magics, and their `%config` options."""

    backend = Unicode("", help="The backend to submit to (default: the site's).").tag(config=True)

    @no_var_expand
    @magic_arguments.magic_arguments()
    @magic_arguments.argument(
        "target", nargs="?", help="for a cell, the variable to bind; for a line, the file"
    )
    @magic_arguments.argument("name", nargs="?", help="for a line, a variable to bind")
    @magic_arguments.argument("--submit", action="store_true", help="also submit the runs")
    @magic_arguments.argument(
        "--update", action="store_true", help="also submit new runs, and rerun stale ones"
    )
    @magic_arguments.argument("--backend", help="local, slurm, ...")
    @magic_arguments.argument(
        "--dry-run",
        action="store_true",
        help="show the scripts, or with --update the actions, and change nothing",
    )
    @magic_arguments.argument("--on-change", choices=("refuse", "rerun", "keep"), default="refuse")
    @line_cell_magic
    def runlist(self, line: str, cell: str | None = None) -> Any:
        """Read a run list into a DataFrame, one row per run: `%%runlist df`, or `%runlist FILE`.

            set walltime 4
            vary rate {{ rates }}
            1..30 mut_$rate ./evolve --seed $seed --rate $rate
            0     report    python report.py ..
            after report mut_*

        In a cell, `{{ expression }}` is evaluated in the notebook's namespace.
        """
        arguments = magic_arguments.parse_argstring(self.runlist, line)
        if cell is None and not arguments.target:
            raise UsageError(
                "specify a file, as in `%runlist run_list`, or start a cell with %%runlist"
            )
        variable_name = arguments.name if cell is None else arguments.target
        has_extra_argument = cell is not None and arguments.name
        if has_extra_argument or (variable_name and not variable_name.isidentifier()):
            raise UsageError(f"{line.strip()!r} must name one variable, as in `%%runlist df`")
        if arguments.update and (arguments.submit or arguments.on_change != "refuse"):
            raise UsageError("--update submits and reruns, so it takes no --submit or --on-change")
        namespace = self.shell.user_ns if self.shell else {}
        try:
            with _print_warnings():
                if cell is None:
                    frame = api.read_runlist(arguments.target.strip("'\""))
                else:
                    frame = api.parse_runlist_cell(
                        cell, lambda expression: eval(expression, namespace), FIRST_BODY_LINE
                    )
            if variable_name:
                namespace[variable_name] = frame
            backend = arguments.backend or self.backend or None
            if arguments.update:
                return api.update_runs(frame, arguments.dry_run, backend=backend)
            if arguments.submit or arguments.dry_run:
                return api.submit(
                    frame, backend, on_change=arguments.on_change, dry_run=arguments.dry_run
                )
        except Error as error:
            raise UsageError(str(error)) from None
        return frame


@contextlib.contextmanager
def _print_warnings() -> Iterator[None]:
    """Print warnings on every call, without a source location: they refer to the run list."""
    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in recorded_warnings:
        print(f"Warning: {warning.message}", file=sys.stderr)


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Register the magics, and bind the name `hpcnb` if it is unbound. `%load_ext` calls this."""
    shell.register_magics(RunlistMagics)
    # The top-level package is above this layer, and Python has already imported it.
    shell.user_ns.setdefault("hpcnb", sys.modules["hpcnb"])
