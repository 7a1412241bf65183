"""The libraries that have a global random number generator. Inspection imports none of them."""

import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class RandomLibrary(NamedTuple):
    """Each function receives the library's module."""

    generator_classes: tuple[str, ...]
    global_generator: tuple[str, str]  # its module and attribute
    seed_generator: Callable[[Any, int], object]
    get_state: Callable[[Any], Any]
    set_state: Callable[[Any, Any], object]


def _seed_numpy(module: Any, seed: int) -> None:
    module.seed(seed if seed < 2**32 else [seed % 2**32, seed >> 32])  # it takes 32-bit words


def _get_torch_state(torch: Any) -> tuple[Any, list[Any]]:
    gpu_states = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return torch.get_rng_state(), gpu_states


def _set_torch_state(torch: Any, state: tuple[Any, list[Any]]) -> None:
    torch.set_rng_state(state[0])
    torch.cuda.set_rng_state_all(state[1])


RANDOM_LIBRARIES = {
    "random": RandomLibrary(
        ("Random",),
        ("random", "_inst"),
        lambda module, seed: module.seed(seed),
        lambda module: module.getstate(),
        lambda module, state: module.setstate(state),
    ),
    "numpy.random": RandomLibrary(
        ("Generator", "RandomState", "BitGenerator"),
        ("numpy.random.mtrand", "_rand"),
        _seed_numpy,
        lambda module: module.get_state(legacy=False),
        lambda module, state: module.set_state(state),
    ),
    "torch": RandomLibrary(
        ("Generator",),
        ("torch", "default_generator"),
        lambda module, seed: module.manual_seed(seed),
        _get_torch_state,
        _set_torch_state,
    ),
}
_GLOBAL_GENERATORS = [library.global_generator for library in RANDOM_LIBRARIES.values()]


def find_global_generator(value: Any) -> tuple[str, str] | None:
    """Return the module and attribute of `value`, if it is a library's global generator."""
    for module_name, attribute in _GLOBAL_GENERATORS:
        if value is not None and getattr(sys.modules.get(module_name), attribute, None) is value:
            return module_name, attribute
    return None


def list_generator_classes() -> tuple[type, ...]:
    return tuple(
        getattr(module, class_name)
        for name, library in RANDOM_LIBRARIES.items()
        if (module := sys.modules.get(name))
        for class_name in library.generator_classes
    )


def get_generator_states() -> dict[str, Any]:
    """Return the state of each imported library's global generator."""
    return {
        name: library.get_state(module)
        for name, library in RANDOM_LIBRARIES.items()
        if (module := sys.modules.get(name))
    }


def set_generator_states(states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        RANDOM_LIBRARIES[name].set_state(importlib.import_module(name), state)
