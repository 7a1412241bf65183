"""Pickling each large object once, as a file of its own to which other pickles refer."""

import io
import pickle
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from hpcnb.experiment.introspection.job_pickler import JobPickler, Writer
from hpcnb.experiment.introspection.object_parts import find_mutable_objects, split_value
from hpcnb.experiment.values import MIN_SHARED_BYTES, is_immutable
from hpcnb.system.files import compute_content_name

_MAX_RETAINED_COUNT = 8
_NUMBER_TYPES = (type(None), bool, int, float, complex)

# Is unpickled as the path of the directory that holds the shared objects.
SHARED_DIRECTORY = sentinel("SHARED_DIRECTORY")

type Dump = Callable[[JobPickler, Any], None]


class SharedObject(NamedTuple):
    value: Any
    name: str  # of its private file, which is the digest of `data`
    data: bytes
    definitions: list[Any]
    mutable_objects: dict[int, Any]


class Pickled(NamedTuple):
    data: bytes
    definitions: list[Any]  # the functions, classes and modules in it and in its shared objects
    shared_objects: dict[str, bytes]  # the pickles that it refers to, by file name


class _WriteAbortedError(BaseException):
    """Stops a pickler. No `except Exception` in a user's reduction may catch it."""


class _LimitedWriter(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes >= MIN_SHARED_BYTES:
            raise _WriteAbortedError
        return super().write(data)


class _ComparingWriter:
    """Compares a pickle with `expected_data`. Large buffers arrive here without being copied."""

    def __init__(self, expected_data: bytes) -> None:
        self._expected_data, self._offset = expected_data, 0

    def write(self, data: bytes | pickle.PickleBuffer, /) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        if not self._expected_data.startswith(view, self._offset):
            raise _WriteAbortedError
        self._offset += view.nbytes


class _ReferencingPickler(JobPickler):
    def __init__(self, file: Writer, references: dict[int, object]) -> None:
        self._references = references
        super().__init__(file)

    def persistent_id(self, value: Any) -> object:
        return self._references.get(id(value))


def _try_dump(pickler: JobPickler, value: Any, dump: Dump = JobPickler.dump_with_globals) -> bool:
    try:
        dump(pickler, value)
    except _WriteAbortedError:
        return False
    return True


def pickle_with_references(
    value: Any, dump: Dump, shared_objects: Iterable[SharedObject] = ()
) -> Pickled:
    """Pickle `value`, with a persistent id for SHARED_DIRECTORY and each of `shared_objects`."""
    references: dict[int, object] = {id(SHARED_DIRECTORY): "directory"}
    copy_counts: Counter[str] = Counter()
    definitions, pickles = [], {}
    for item in shared_objects:
        references[id(item.value)] = item.name, copy_counts[item.name]
        copy_counts[item.name] += 1
        definitions += item.definitions
        pickles[item.name] = item.data
    dump(pickler := _ReferencingPickler(file := io.BytesIO(), references), value)
    return Pickled(file.getvalue(), definitions + pickler.definitions, pickles)


class SharingPickler:
    """Pickles values that may have large parts in common, which it recognizes by their identity."""

    def __init__(self) -> None:
        self._shared_objects: dict[int, SharedObject] = {}
        self._unchanged_ids: set[int] = set()

    def expect_mutations(self) -> None:
        """The user's code has run, so each object is compared with its pickle on its next use."""
        self._unchanged_ids.clear()
        while len(self._shared_objects) > _MAX_RETAINED_COUNT:
            del self._shared_objects[next(iter(self._shared_objects))]

    def pickle_value(self, value: Any, dump: Dump = JobPickler.dump_with_globals) -> Pickled:
        # Merely reducing a large object can copy it, so a known one is looked for first.
        if not self._shared_objects:
            if _try_dump(pickler := JobPickler(file := _LimitedWriter()), value, dump):
                return Pickled(file.getvalue(), pickler.definitions, {})
        return pickle_with_references(value, dump, self._select_shared_objects(value))

    def _select_shared_objects(self, value: Any) -> list[SharedObject]:
        """Omit those that have a mutable object in common with the rest: it would be duplicated."""
        parts, inline_ids = split_value(value)
        candidates = []
        for part in parts:
            if type(part) in _NUMBER_TYPES:
                continue
            if shared_object := self._get_shared_object(part):
                candidates.append(shared_object)
            else:
                inline_ids.update(find_mutable_objects(part))
        return [
            item
            for item in candidates
            if item.mutable_objects.keys().isdisjoint(inline_ids)
            and all(
                other is item
                or item.mutable_objects.keys().isdisjoint(other.mutable_objects.keys())
                for other in candidates
            )
        ]

    def _get_shared_object(self, part: Any) -> SharedObject | None:
        shared_object = self._shared_objects.pop(id(part), None)
        if shared_object and id(part) not in self._unchanged_ids and not is_immutable(part):
            if not _try_dump(JobPickler(_ComparingWriter(shared_object.data)), part):
                shared_object = None
        if not shared_object:
            if _try_dump(JobPickler(_LimitedWriter()), part):
                return None
            (pickler := JobPickler(file := io.BytesIO())).dump_with_globals(part)
            name = compute_content_name(data := file.getvalue())
            mutable_objects = find_mutable_objects(part)
            shared_object = SharedObject(part, name, data, pickler.definitions, mutable_objects)
        self._shared_objects[id(part)] = shared_object
        self._unchanged_ids.add(id(part))
        return shared_object
