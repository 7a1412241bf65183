"""A row's function and object arguments, as serializable data."""

import functools
import types
lazy from typing import Any

import msgspec

lazy from hpcnb.experiment import functions
lazy from hpcnb.experiment.frame import Row, find_referenced_names
lazy from hpcnb.experiment.introspection.fingerprint import Fingerprint, Fingerprinter
lazy from hpcnb.experiment.introspection.format1_digest import compute_format1_digest
lazy from hpcnb.experiment.introspection.shared_pickles import SharingPickler
lazy from hpcnb.experiment.labels import sort_containers


class FunctionCall(msgspec.Struct, frozen=True):
    """The two indexes refer to the batch's `pickles`, and are None if it has none."""

    parameter_names: frozenset[str]
    arguments: tuple[str, ...] = ()  # the run's values that the function takes
    function_index: int | None = None
    objects_index: int | None = None  # the parameters that are not plain values
    object_digests: dict[str, str] = {}
    modules: dict[str, str] = {}  # the path of each user module that it or its objects need
    strings: frozenset[str] = frozenset()  # the texts in it or its objects that may be paths
    format1_text: str = ""  # its `command` as ledger format 1 stored it, if that was requested


class CallEncoder:
    """Inspects and pickles each distinct function, and each distinct set of objects, once."""

    def __init__(self, pickles: list[bytes] | None, include_format1_texts: bool) -> None:
        self._pickles, self._include_format1_texts = pickles, include_format1_texts
        self.shared_objects: dict[str, bytes] = {}
        self._fingerprints: dict[int, Fingerprint] = {}
        self._format1_texts: dict[int, str] = {}
        self._pickle_indexes: dict[object, int] = {}
        self._calls: dict[object, FunctionCall] = {}
        self._signature_names: dict[int, frozenset[str]] = {}
        self._arguments: dict[object, tuple[str, ...]] = {}

    def _add_pickle(
        self, key: object, value: Any, description: str, parts: list[tuple[Any, Fingerprint]]
    ) -> int:
        """`parts` are the functions and objects in `value` that the run uses."""
        assert self._pickles is not None
        if key not in self._pickle_indexes:
            for part, fingerprint in parts:
                # Any other parameter may be or hold a generator: it is that condition's own.
                if part is value or isinstance(part, types.FunctionType):
                    functions.check_random_generators(part, description, fingerprint.patches)
            patches = [fingerprint.patches for _, fingerprint in parts]
            self._pickle_indexes[key] = len(self._pickles)
            pickler = None if callable(value) else self._sharing_pickler
            pickled = functions.pickle_with_shared_objects(value, description, patches, pickler)
            self._pickles.append(pickled.data)
            self.shared_objects |= pickled.shared_objects
        return self._pickle_indexes[key]

    @functools.cached_property
    def _sharing_pickler(self) -> SharingPickler:
        return SharingPickler()

    @functools.cached_property
    def _fingerprinter(self) -> Fingerprinter:
        return Fingerprinter()

    def _get_fingerprint(self, value: Any) -> Fingerprint:
        if id(value) not in self._fingerprints:
            sorted_value = sort_containers(value, sorts_sets=False)  # a set's digest has no order
            self._fingerprints[id(value)] = self._fingerprinter.compute_fingerprint(sorted_value)
        return self._fingerprints[id(value)]

    def _get_format1_text(self, function: Any) -> str:
        if self._include_format1_texts and id(function) not in self._format1_texts:
            digest = compute_format1_digest(function)
            self._format1_texts[id(function)] = functions.describe_function(function, digest)
        return self._format1_texts.get(id(function), "")

    def encode_call(self, row: Row) -> FunctionCall:
        object_ids = tuple((name, id(value)) for name, value in (row.objects or {}).items())
        if (key := (id(row.function), tuple(row.parameters), object_ids)) not in self._calls:
            self._calls[key] = self._create_call(row, object_ids)
        return self._calls[key]

    def _create_call(self, row: Row, objects_key: object) -> FunctionCall:
        function, objects, names = row.function, row.objects or {}, set(row.parameters)
        assert function is not None and row.fingerprint
        if is_new_signature := (signature_key := (id(function), *names)) not in self._arguments:
            self._arguments[signature_key] = tuple(functions.select_arguments(function, names))
            self._signature_names[id(function)] = frozenset(find_referenced_names(function))
        arguments = self._arguments[signature_key]
        fingerprints = {
            name: self._get_fingerprint(value)
            for name, value in objects.items()
            if name in arguments
        }
        function_index = objects_index = None
        if self._pickles is not None:
            description, parts = f"{row.run}'s function", [(function, row.fingerprint)]
            function_index = self._add_pickle(id(function), function, description, parts)
            if is_new_signature:
                functions.check_arguments(function, list(arguments), names)
            if objects:
                parts = [(objects[name], item) for name, item in fingerprints.items()]
                key, description = (objects_key, *fingerprints), f"a parameter of {row.run}"
                objects_index = self._add_pickle(key, objects, description, parts)
        all_fingerprints = [row.fingerprint, *fingerprints.values()]
        return FunctionCall(
            self._signature_names[id(function)],
            arguments,
            function_index,
            objects_index,
            {name: fingerprint.digest for name, fingerprint in fingerprints.items()},
            {**fingerprint.modules for fingerprint in all_fingerprints},
            frozenset().union(*(fingerprint.strings for fingerprint in all_fingerprints)),
            self._get_format1_text(function),
        )
