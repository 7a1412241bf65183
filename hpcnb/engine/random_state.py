"""Seeding the global generators of `random`, NumPy and torch."""

import contextlib
import functools
import random  # noqa: F401  # seeded before any fork, so that each child reseeds it as usual
lazy from collections.abc import Iterator
lazy from typing import Any

from hpcnb.experiment.random_generators import RANDOM_LIBRARIES, set_generator_states
from hpcnb.system.import_hooks import call_after_import, cancel_import_callback

_CALLBACK_KEY = "seed"


def seed_global_generators(seed: int, previous_states: dict[str, Any] | None = None) -> None:
    """Seed each library now, or at its import. Their states are added to `previous_states`."""

    def seed_library(name: str, module: Any) -> None:
        if previous_states is not None:
            previous_states[name] = RANDOM_LIBRARIES[name].get_state(module)
        RANDOM_LIBRARIES[name].seed_generator(module, seed)

    for name in RANDOM_LIBRARIES:
        call_after_import(name, _CALLBACK_KEY, functools.partial(seed_library, name))


@contextlib.contextmanager
def use_seeded_generators(seed: int) -> Iterator[None]:
    """Like `seed_global_generators`, but restore the previous states on exit."""
    previous_states: dict[str, Any] = {}
    try:
        seed_global_generators(seed, previous_states)
        yield
    finally:
        for name in RANDOM_LIBRARIES:
            cancel_import_callback(name, _CALLBACK_KEY)
        set_generator_states(previous_states)
