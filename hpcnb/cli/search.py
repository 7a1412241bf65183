"""The commands of searches. `report-metric` runs often, so it imports neither pandas nor Optuna."""

import contextlib
from argparse import ArgumentParser, Namespace
lazy import json
lazy import os
lazy from typing import Any

lazy import optuna
lazy import pandas as pd

from hpcnb import api
from hpcnb.cli.arguments import (
    Handler,
    add_json_option,
    add_on_change_option,
    add_setting_options,
    add_where_arguments,
    find_default_where,
    parse_setting_options,
    resolve_dest_dir,
)
from hpcnb.errors import Error
lazy from hpcnb.cli import output
lazy from hpcnb.cli.experiment import report_outcome

EXIT_PRUNED = 3


def define_submit_search_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb submit-search`, and return its handler."""
    add_argument = parser.add_argument
    add_argument("name", metavar="NAME", help="the trials are the runs NAME_0, NAME_1, ...")
    add_argument("command", metavar="COMMAND", help="shell text that reads the parameters")
    add_argument(
        "--range", action="append", default=[], metavar="PARAMETER=LOW:HIGH[:log]",
        help="integers if both ends are, otherwise floats; may be repeated",
    )  # fmt: skip
    add_argument(
        "--choices", action="append", default=[], metavar="PARAMETER=A,B,...",
        help="may be repeated",
    )  # fmt: skip
    add_argument("--trial-count", type=int, required=True, metavar="N")
    add_argument("--max-parallel", type=int, required=True, metavar="N")
    add_argument("--metric", help="a name in the output, or FILE:KEY (default: the last line)")
    add_argument("--direction", choices=("minimize", "maximize"), default="minimize")
    for kind, example in (("sampler", "tpe:seed=1"), ("pruner", "median:n_warmup_steps=5")):
        add_argument(
            f"--{kind}", metavar="CLASS[:KEY=VALUE,...]",
            help=f"one of Optuna's {kind}s, such as {example}",
        )  # fmt: skip
    add_argument("--dest-dir", metavar="DIRECTORY", help="the directory for the results")
    add_argument("--after", metavar="NAME", help="a dependency of every trial")
    add_argument("--dry-run", action="store_true", help="show the scripts, and change nothing")
    add_argument("--wait", action="store_true", help="wait for the trials, with a progress bar")
    add_setting_options(parser)
    add_on_change_option(parser)
    add_json_option(parser)
    return _submit_search


def _parse_value(text: str) -> Any:
    """Return a number only if a command would receive it as the same text."""
    for number_type in (int, float):
        with contextlib.suppress(ValueError):
            if str(number := number_type(text)) == text and abs(number) < 2**53:
                return number
    return text


def _parse_range(text: str) -> Any:
    fields = text.split(":")
    if len(fields) < 2 or fields[2:] not in ([], ["log"]):
        raise ValueError("expected LOW:HIGH or LOW:HIGH:log")
    low, high, is_logarithmic = fields[0], fields[1], len(fields) == 3
    if low.lstrip("+-").isdecimal() and high.lstrip("+-").isdecimal():
        return optuna.distributions.IntDistribution(int(low), int(high), log=is_logarithmic)
    return optuna.distributions.FloatDistribution(float(low), float(high), log=is_logarithmic)


def _parse_choices(text: str) -> list[Any]:
    if not text:
        raise ValueError("expected PARAMETER=A,B,...")
    return list(map(_parse_value, text.split(",")))


def _parse_search_space(arguments: Namespace) -> dict[str, Any]:
    search_space = {}
    for flag, parse_domain in (("range", _parse_range), ("choices", _parse_choices)):
        for assignment in getattr(arguments, flag):
            name, _, text = assignment.partition("=")
            if name in search_space:
                raise Error(f"the parameter {name!r} is given twice")
            try:
                search_space[name] = parse_domain(text)
            except ValueError as error:
                raise Error(f"--{flag} {assignment!r}: {error}") from None
    if not search_space:
        raise Error("a search needs at least one --range or --choices")
    return search_space


def _create_optuna_object(kind: str, text: str | None) -> Any:
    if text is None:
        return None
    module = getattr(optuna, f"{kind}s")
    class_names = {
        name.lower().removesuffix(kind): name
        for name in module.__all__
        if name.lower().endswith(kind) and not name.startswith("Base")
    }
    name, _, options = text.partition(":")
    if not (class_name := class_names.get(name.lower().replace("-", "").removesuffix(kind))):
        raise Error(f"--{kind} {name!r} is not one of {', '.join(sorted(class_names))}")
    keywords = {}
    for key, _, value in (option.partition("=") for option in options.split(",") if option):
        keywords[key] = value
        with contextlib.suppress(ValueError):
            keywords[key] = json.loads(value.lower())
    try:
        return getattr(module, class_name)(**keywords)
    except (TypeError, ValueError, ImportError) as error:
        raise Error(f"--{kind} {text!r}: {error}") from None


def _submit_search(arguments: Namespace) -> int:
    api.require_optuna()
    settings = {"dest_dir": arguments.dest_dir, "after": arguments.after}
    with output.redirect_messages(arguments):
        frame = api.submit_search(
            arguments.name,
            arguments.command,
            _parse_search_space(arguments),
            arguments.trial_count,
            arguments.max_parallel,
            arguments.metric,
            arguments.direction,
            _create_optuna_object("sampler", arguments.sampler),
            _create_optuna_object("pruner", arguments.pruner),
            on_change=arguments.on_change,
            dry_run=arguments.dry_run,
            **settings | parse_setting_options(arguments),
        )
    if arguments.wait and not arguments.dry_run:
        return report_outcome(arguments, api.wait(frame, bar=True))
    output.print_status(arguments, frame)
    return 0


def define_report_metric_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb report-metric`, and return its handler."""
    parser.epilog = f"Exit status: {EXIT_PRUNED} if the trial is pruned, otherwise 0."
    parser.add_argument("step", type=int, metavar="STEP")
    parser.add_argument("value", type=float, metavar="VALUE")
    return _report_metric


def _report_metric(arguments: Namespace) -> int:
    try:
        api.report_metric(arguments.step, arguments.value)
    except api.TrialPruned:
        return EXIT_PRUNED
    return 0


def define_load_study_command(parser: ArgumentParser) -> Handler:
    """Add the arguments of `hpcnb load-study`, and return its handler."""
    add_where_arguments(parser, with_filters=False)
    parser.add_argument("--name", help="the search, if there are several")
    return _print_study


def _print_study(arguments: Namespace) -> int:
    where = arguments.where or find_default_where()
    dest_dir = resolve_dest_dir(where) if os.path.isfile(where) else where
    study = api.load_study(dest_dir, name=arguments.name)
    rows = [
        {"run": trial.user_attrs["run"], "state": trial.state.name, "value": trial.value}
        | {"params_value" if name == "value" else name: item for name, item in trial.params.items()}
        for trial in study.trials
    ]
    (output.print_json if arguments.json else output.print_table)(pd.DataFrame(rows, dtype=object))
    if not arguments.json and any(row["state"] == "COMPLETE" for row in rows):
        print(f"best: {study.best_value} in {study.best_trial.user_attrs['run']}")
    return 0
