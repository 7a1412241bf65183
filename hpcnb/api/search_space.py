"""Converting a `search_space` to Optuna's distributions, and to example rows for validation."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
    distribution_to_json,
)

from hpcnb.errors import Error
from hpcnb.experiment.definitions import RunDefinition
from hpcnb.experiment.frame import convert_numpy_scalars
from hpcnb.experiment.labels import format_label, is_primitive
from hpcnb.experiment.literals import format_literals, parse_literals
from hpcnb.experiment.setting_parsers import SETTING_COLUMNS
from hpcnb.experiment.values import MAX_EXACT_INTEGER, check_parameter
from hpcnb.ledger.search_records import Dimension

type _Range = FloatDistribution | IntDistribution


def _parse_range(low: Any, high: Any) -> _Range:
    if not all(isinstance(end, numbers.Real) and not isinstance(end, bool) for end in (low, high)):
        raise Error(f"{(low, high)!r} is not a range of numbers; write choices as a list")
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise Error(f"the range {(low, high)!r} must be finite, with low <= high")
    if isinstance(low, numbers.Integral) and isinstance(high, numbers.Integral):
        if max(abs(int(low)), abs(int(high))) > MAX_EXACT_INTEGER:
            raise Error(f"the ends of the range {(low, high)!r} must be within ±2**53")
        return IntDistribution(int(low), int(high))
    return FloatDistribution(float(low), float(high))


def _parse_domain(domain: Any) -> _Range | list[Any]:
    if isinstance(domain, FloatDistribution | IntDistribution):
        return domain
    if isinstance(domain, tuple) and len(domain) == 2:
        return _parse_range(*domain)
    if isinstance(domain, CategoricalDistribution):
        domain = list(domain.choices)
    if not isinstance(domain, list | range | np.ndarray):
        raise Error(
            f"expected (low, high), a list of choices or an Optuna distribution, not {domain!r}"
        )
    if not len(domain):
        raise Error("the list of choices is empty")
    return convert_numpy_scalars(list(domain))


class SearchSpace:
    """For a function, `objects` has the choices that are stored as labels, by name and label."""

    def __init__(self, search_space: Mapping[str, Any], is_function: bool) -> None:
        if not isinstance(search_space, Mapping) or not search_space:
            raise Error(
                "search_space must map at least one name to (low, high), a list or an Optuna "
                f"distribution, not {search_space!r}"
            )
        self._domains: dict[str, _Range | list[Any]] = {}
        self._is_function = is_function
        self.objects: dict[str, dict[str, Any]] = {}
        for name, domain in search_space.items():
            try:
                _check_name(name)
                self._domains[name] = parsed_domain = _parse_domain(domain)
                if is_function and isinstance(parsed_domain, list):
                    self._domains[name] = [self._label_choice(name, item) for item in parsed_domain]
            except Error as error:
                raise Error(f"search_space[{name!r}]: {error}") from None

    def _label_choice(self, name: str, choice: Any) -> Any:
        if choice is None or is_primitive(choice):
            return choice
        self.objects.setdefault(name, {})[label := format_label(choice)] = choice
        return label

    def build_example_columns(self) -> pd.DataFrame:
        """Return rows that, between them, have every categorical choice in order."""
        values_by_name = {
            name: domain if isinstance(domain, list) else [domain.low]
            for name, domain in self._domains.items()
        }
        if self._is_function:  # a None would be stored as an object, for all trials
            for name, values in values_by_name.items():
                values_by_name[name] = ["None" if value is None else value for value in values]
        rows = [
            {name: values[index % len(values)] for name, values in values_by_name.items()}
            for index in range(max(map(len, values_by_name.values())))
        ]
        columns = {
            name: np.fromiter((row[name] for row in rows), dtype=object) for name in values_by_name
        }
        as_typed = [
            format_literals({name: "None" for name, value in row.items() if value is None})
            for row in rows
        ]
        return pd.DataFrame(columns, dtype=object).assign(as_typed=as_typed)

    def build_dimensions(self, examples: list[RunDefinition]) -> tuple[Dimension, ...]:
        """`examples` are those rows, whose choices have become what the ledger stores."""
        dimensions = []
        for name, domain in self._domains.items():
            distribution: BaseDistribution
            if isinstance(domain, list):
                runs = examples[: len(domain)]
                choices = [run.parameters.get(name) for run in runs]
                choices = domain if self._is_function else choices
                if len(set(choices)) < len(choices):
                    raise Error(f"search_space[{name!r}]: two of the choices {choices} are equal")
                distribution = CategoricalDistribution(choices)
                literals = tuple(parse_literals(run.as_typed).get(name, "") for run in runs)
            else:
                distribution, literals = domain, ()
            dimensions.append(Dimension(name, distribution_to_json(distribution), literals))
        return tuple(dimensions)


def _check_name(name: Any) -> None:
    if not (isinstance(name, str) and name.isidentifier() and name.isascii()):
        raise Error("the name is not a valid variable name")
    if name in SETTING_COLUMNS:
        raise Error(f"{name} is a setting, which all trials share; rename the parameter")
    check_parameter(name)
