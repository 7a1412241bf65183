"""The callable that a trial executes in place of the user's function."""

import os
import sys
from collections.abc import Callable, Coroutine, Mapping
from typing import Any
lazy import asyncio

from hpcnb.errors import Error
from hpcnb.runs.trial_reports import Reports, TrialPruned, append_report, convert_number


class TrialFunction:
    """Reports the function's metric, so that no other process has to unpickle its return value.

    It has the function's name and signature. `objects` has, by parameter and label, the choices
    that the ledger cannot store.
    """

    def __init__(
        self, function: Callable[..., Any], metric: str, objects: dict[str, dict[str, Any]]
    ) -> None:
        self.__wrapped__, self.metric, self.objects = function, metric, objects
        self.__name__ = getattr(function, "__name__", type(function).__name__)

    def __call__(self, /, **arguments: Any) -> Any:
        run_directory = os.environ.get("HPCNB_RUN_DIR", "")
        for name in self.objects.keys() & arguments.keys():
            arguments[name] = self.objects[name].get(arguments[name], arguments[name])
        try:
            result = self.__wrapped__(**arguments)
            result = asyncio.run(result) if isinstance(result, Coroutine) else result
        except BaseException as error:
            optuna_class = getattr(sys.modules.get("optuna"), "TrialPruned", TrialPruned)
            if not (run_directory and isinstance(error, TrialPruned | optuna_class)):
                raise
            append_report(run_directory, is_pruned=True)
            last_value = Reports().read_new_reports(run_directory).last_value
            return {self.metric: last_value} if self.metric else last_value
        if result is not None and run_directory:
            append_report(run_directory, value=self._extract_metric(result))
        return result

    def _extract_metric(self, result: Any) -> float:
        value, description = result, f"{self.__name__} returned"
        if self.metric and convert_number(result) is None:
            fields = result._asdict() if hasattr(result, "_asdict") else result
            fields = dict(fields) if hasattr(fields, "keys") else getattr(fields, "__dict__", {})
            if self.metric not in fields:
                keys = ", ".join(map(str, fields)) or "none"
                raise Error(
                    f"{description} a {type(result).__name__} without the metric "
                    f"{self.metric!r}; its keys are: {keys}"
                )
            value, description = fields[self.metric], f"the metric {self.metric!r} is"
        if (number := convert_number(value)) is None:
            has_keys = isinstance(value, Mapping) and not self.metric
            advice = f"; pass one of its keys as metric: {list(value)}" if has_keys else ""
            raise Error(f"{description} a {type(value).__name__}, which is not a number{advice}")
        return number
