"""Python functions as commands: their descriptions, their pickles and their arguments."""

import functools
import inspect
import io
from collections.abc import Callable, Sequence
from typing import Any

from hpcnb.errors import Error
from hpcnb.experiment.pickling import pickle_import_path
from hpcnb.experiment.settings import RESOURCE_KEYS
from hpcnb.experiment.values import PARENTS_ARGUMENT
lazy from hpcnb.experiment.introspection.captured_generators import find_captured_generator
lazy from hpcnb.experiment.introspection.job_pickler import JobPickler
lazy from hpcnb.experiment.introspection.module_patches import ModulePatches, format_path
lazy from hpcnb.experiment.introspection.shared_pickles import Pickled, SharingPickler
lazy from hpcnb.experiment.introspection.value_pickler import is_picklable


def describe_function(function: Callable[..., Any], digest: str) -> str:
    """Return the text that represents `function` as a `command`. It is the same in every kernel."""
    return format_function_text(getattr(function, "__name__", type(function).__name__), digest)


def format_function_text(name: str, digest: str) -> str:
    return f"<function {name} {digest}>"


def pickle_for_job(value: Any, description: str, patches: Sequence[ModulePatches] = ()) -> bytes:
    """Return two concatenated pickles for a compute node: the absolute `sys.path`, then `value`.

    `description` names the value in the `Error` that is raised if it cannot be pickled.
    """
    return pickle_with_shared_objects(value, description, patches, None).data


def pickle_with_shared_objects(
    value: Any, description: str, patches: Sequence[ModulePatches], pickler: SharingPickler | None
) -> Pickled:
    """Like `pickle_for_job`, but the data only refers to the large objects that `pickler` finds."""
    for item in patches:
        if item.rejection:
            raise Error(f"{description} {item.rejection}")
    try:
        if pickler:
            pickled = pickler.pickle_value(
                value, functools.partial(JobPickler.dump_with_state, patches=patches)
            )
        else:
            JobPickler(file := io.BytesIO()).dump_with_state(value, patches)
            pickled = Pickled(file.getvalue(), [], {})
        return pickled._replace(data=pickle_import_path(pickled.shared_objects) + pickled.data)
    except Exception as error:  # a user's __reduce__ can raise any exception
        for item in patches:
            for path, patch_value in item.values.items():
                if not is_picklable(patch_value):
                    description += f" uses {format_path(path)}, which was modified after import and"
                    break
        raise Error(f"{description} can't be sent to a job: {error}") from None


def check_random_generators(function: Any, description: str, patches: ModulePatches) -> None:
    """Raise `Error` if the runs of `function` would share a random generator."""
    name = getattr(function, "__name__", type(function).__name__)
    patch_values = {format_path(path): value for path, value in patches.hashed_values.items()}
    if rejection := find_captured_generator({name: function, **patch_values}):
        raise Error(f"{description} {rejection}")


def _find_bound_names(function: Any) -> set[str]:
    """Return the parameters to which `functools.partial` has given a value."""
    function = inspect.unwrap(function, stop=lambda item: isinstance(item, functools.partial))
    if not isinstance(function, functools.partial):
        return set()
    names = {*function.keywords, *_find_bound_names(function.func)}
    if function.args:
        parameters = inspect.signature(function.func).parameters
        names |= parameters.keys() - inspect.signature(function).parameters.keys()
    return names


def select_arguments(function: Callable[..., Any], parameters: set[str]) -> list[str]:
    """Return the names among a run's `parameters` and hpcnb's own that `function` receives.

    A function with `**kwargs` also receives `seed` and all `parameters`.
    """
    signature = inspect.signature(function)
    available_names = {"seed", "name", PARENTS_ARGUMENT, *RESOURCE_KEYS, *parameters}
    names = available_names & signature.parameters.keys()
    if any(item.kind is inspect.Parameter.VAR_KEYWORD for item in signature.parameters.values()):
        names |= {"seed", *parameters}
    return sorted(names - _find_bound_names(function))


def check_arguments(
    function: Callable[..., Any], arguments: list[str], parameters: set[str]
) -> None:
    """Raise `Error` if the function requires any other argument, or cannot receive `parameters`."""
    name = getattr(function, "__name__", "the function")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise Error(f"{name} is a generator function; return a list instead of using `yield`")
    if bound_names := ", ".join(sorted(parameters & _find_bound_names(function))):
        raise Error(
            f"{bound_names} is a parameter of the run, and is also bound by functools.partial; "
            "remove one of the two"
        )
    try:
        inspect.signature(function).bind(**dict.fromkeys(arguments))
    except TypeError as error:
        available = ", ".join(sorted({"seed", *parameters}))
        raise Error(
            f"{name} can't be called with the run's values ({available}): {error}"
        ) from None
