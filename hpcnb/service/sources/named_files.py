"""Finding the files that a run's command, parameters, function and `source_files` name."""

import functools
import glob
import os
import re
import shutil
from collections import ChainMap
from collections.abc import Iterable, Mapping

import msgspec

from hpcnb.errors import Error
from hpcnb.experiment.credentials import choose_version_scheme
from hpcnb.experiment.definitions import FUNCTION_PREFIX, RunDefinition
from hpcnb.experiment.dependencies import is_glob
from hpcnb.experiment.file_versions import ABSENT, CODE_SCHEME, expand_glob, is_system_path
from hpcnb.experiment.literals import JSON_LITERAL, format_run_variables, parse_literals
from hpcnb.experiment.path_words import Word, WordRole, is_output_name, parse_words
from hpcnb.experiment.shell import find_variable_names, substitute_variables
from hpcnb.ledger.records import NO_SOURCES, RunSources, SettingsGroup
from hpcnb.service.sources.figures import is_figure
from hpcnb.service.sources.listing import MAX_FILE_COUNT, split_patterns
from hpcnb.service.sources.project import Project, get_project_directory
from hpcnb.system.files import is_within

_MAX_PATH_LENGTH = 4096
_JSON_STRING_PATTERN = re.compile(r'"([^"\\]*)"')
_SHELL_BUILTINS = frozenset(
    ("cd", "echo", "exit", "export", "false", "printf", "test", "true", "[")
)


@functools.lru_cache(maxsize=256)
def _is_environment_directory(directory: str) -> bool:
    """Return whether this is the `bin` of an installation, whose programs are no one's sources."""
    prefix, name = os.path.split(directory)
    markers = ("pyvenv.cfg", "conda-meta", "lib/python3*")
    is_bin = name == "bin" and any(glob.glob(marker, root_dir=prefix) for marker in markers)
    return is_bin or name == "shims"


@functools.lru_cache(maxsize=1024)
def _find_path_variables(command: str) -> frozenset[str]:
    """Return the variables whose numeric values can change which files a command names."""
    words = parse_words(command)
    changes_directory = any(word.role is WordRole.DIRECTORY for word in words)
    return frozenset(
        {
            *find_variable_names(word.text)
            for word in words
            if changes_directory or word.variable or "/" in word.text or is_glob(word.text)
        }
    )


def find_outside_patterns(project: Project, group: SettingsGroup) -> list[str]:
    """Return the entries of `source_files` that are not in `config_dir`, as stored paths."""
    settings = group.settings.files
    if not settings.source_files:
        return []
    patterns = split_patterns(settings.source_files, config_dir := settings.config_dir or "")
    if project.reader.is_directory(config_dir):
        lister = project.get_lister(config_dir, settings.inputs)
        patterns = lister.list_files(settings.source_files).unmatched_patterns
    stored_patterns = []
    for pattern in patterns:
        if not os.path.isabs(pattern):
            roots = [config_dir] if config_dir and expand_glob(pattern, config_dir) else []
            root = [*roots, get_project_directory(group)][0]
            pattern = os.path.relpath(os.path.join(root, pattern), project.dest_dir)
        is_directory = project.reader.is_directory(project.get_full_path(pattern))
        stored_patterns.append(f"{glob.escape(pattern)}/**" if is_directory else pattern)
    return stored_patterns


def list_matching_files(project: Project, pattern: str) -> dict[str, str]:
    """Return the version of each file outside `dest_dir` that a stored pattern matches."""
    is_literal = project.reader.stat_path(project.get_full_path(pattern))
    paths = [pattern] if is_literal else expand_glob(pattern, project.dest_dir)
    if len(paths) > MAX_FILE_COUNT:
        raise Error(f"{project.format_path(pattern)} matches over {MAX_FILE_COUNT:,} source files")
    versions = {path: _read_version(project, path) for path in paths}
    return {path: version for path, version in versions.items() if version}


def _read_version(project: Project, path: str) -> str:
    path = project.get_full_path(path)
    if is_within(path, project.dest_dir) or "/__pycache__/" in path:
        return ABSENT
    return project.reader.read_version(path, choose_version_scheme(path))


class SourceFinder:
    """Builds runs' `RunSources`. Equal results are one object, and are seldom computed twice."""

    def __init__(self, project: Project) -> None:
        self._project = project
        self._sources_by_key: dict[tuple[object, ...], RunSources] = {}
        self._sources_by_content = {msgspec.msgpack.encode(NO_SOURCES): NO_SOURCES}
        self._keyed_objects: list[object] = []  # keeps the ids in the keys unique
        self.list_matching_files = functools.cache(functools.partial(list_matching_files, project))
        self.find_program = functools.cache(self._find_program)
        self.resolve_directory = functools.cache(os.path.realpath)

    def _find_program(self, name: str) -> str:
        """Return the path of a program on PATH, if it is the user's own."""
        path = "" if name in _SHELL_BUILTINS else shutil.which(name) or ""
        return path if os.path.isabs(path) and os.stat(path).st_uid == os.geteuid() else ""

    def find_sources(
        self, definition: RunDefinition, group: SettingsGroup, previous: RunSources = NO_SOURCES
    ) -> RunSources:
        """`previous` is what the run was last submitted with."""
        values = {"seed": definition.seed, "name": definition.name, **definition.parameters}
        is_function = definition.command.startswith(FUNCTION_PREFIX)
        names = () if is_function else _find_path_variables(definition.command)
        key = (
            definition.command, id(definition.function), id(group), id(previous),
            *(item for item in definition.parameters.items() if type(item[1]) is str),
            *map(values.get, names), definition.as_typed,
        )  # fmt: skip
        if (sources := self._sources_by_key.get(key)) is None:
            self._keyed_objects.append((definition.function, group, previous))
            builder = _SourceBuilder(self, self._project, group, previous)
            sources = builder.build_sources(definition, format_run_variables(definition))
            sources = self._sources_by_content.setdefault(msgspec.msgpack.encode(sources), sources)
            self._sources_by_key[key] = sources
        return sources


class _SourceBuilder:
    def __init__(
        self, finder: SourceFinder, project: Project, group: SettingsGroup, previous: RunSources
    ) -> None:
        self._finder, self._project = finder, project
        self._group, self._previous = group, previous
        self._directories: list[str] = []  # to which the command has changed
        self._files: dict[str, str] = {}
        self._roles: dict[str, set[WordRole]] = {}
        self._globs: dict[str, None] = {}
        self._config_patterns: dict[str, None] = {}

    def build_sources(self, definition: RunDefinition, variables: dict[str, str]) -> RunSources:
        call, previous = definition.function, self._previous
        is_stored_function = not call and definition.command.startswith(FUNCTION_PREFIX)
        if call:
            for text in sorted(call.strings):
                self._add_word(text, WordRole.POSSIBLE_OUTPUT)
        elif is_stored_function:
            for path in (*previous.files, *previous.globs):
                self._add_path(path, WordRole.POSSIBLE_OUTPUT)
            self._config_patterns = dict.fromkeys(previous.config_patterns)
        else:
            self._add_command(parse_words(definition.command), variables)
        for name, value in definition.parameters.items():
            if type(value) is str:
                role = WordRole.POSSIBLE_OUTPUT if is_output_name(f" {name}") else WordRole.INPUT
                is_json = parse_literals(definition.as_typed).get(name) == JSON_LITERAL
                for text in _JSON_STRING_PATTERN.findall(value) if is_json else [value]:
                    self._add_word(text, role)
        files, possible_outputs = self._classify_files()
        for pattern in find_outside_patterns(self._project, self._group):
            if not (matches := self._finder.list_matching_files(pattern)):
                description = self._project.format_path(pattern)
                raise Error(f"{definition.run}: source_files: no file matches {description}")
            files |= matches
            self._globs |= {} if pattern in matches else {pattern: None}
            possible_outputs = [path for path in possible_outputs if path not in matches]
        module_paths = call.modules if call else {}
        if is_stored_function:
            module_paths = {name: path for name, (path, _) in previous.modules.items()}
        image = self._group.settings.files.container_image
        return RunSources(
            files,
            tuple(possible_outputs),
            tuple(self._globs),
            tuple(self._config_patterns),
            self._read_modules(definition.run, module_paths),
            call.object_digests if call else previous.object_digests if is_stored_function else {},
            previous.function_text if is_stored_function else "",
            self._project.read_image_version(image) if image else "",
        )

    def _read_modules(self, run: str, paths: Mapping[str, str]) -> dict[str, tuple[str, str]]:
        read_version = self._project.reader.read_version
        modules = {
            name: (path, read_version(path, CODE_SCHEME if path.endswith(".py") else ""))
            for name, path in paths.items()
        }
        for name, (path, version) in modules.items():
            if not version:
                raise Error(f"{run}: its function imports {name}, but {path} does not exist")
        return modules

    def _classify_files(self) -> tuple[dict[str, str], list[str]]:
        """A file that did not exist when the run was first submitted may be one that it writes."""
        files, possible_outputs = {}, []
        earlier_outputs = set(self._previous.possible_outputs)
        for path, version in self._files.items():
            if WordRole.OUTPUT not in (roles := self._roles[path]):
                files[path] = version
                if not version or path in earlier_outputs or roles == {WordRole.POSSIBLE_OUTPUT}:
                    possible_outputs.append(path)
        return files, possible_outputs

    def _add_command(self, words: Iterable[Word], run_variables: dict[str, str]) -> None:
        run_variables |= {"HPCNB_DEST_DIR": "..", "HPCNB_RUN_DIR": ".", "PWD": "."}
        variables = ChainMap(run_variables, os.environ)
        for word in words:
            text = substitute_variables(word.text, variables)
            # A variable of the environment may be a secret, which must not be stored as a path.
            names = find_variable_names(word.text) - run_variables.keys() - {""}
            is_public = all(self._project.reader.stat_path(os.getenv(name, "")) for name in names)
            if word.role is WordRole.ASSIGNMENT:
                run_variables[word.variable] = os.path.expanduser(text) if is_public else ""
            elif word.role is WordRole.DIRECTORY:
                self._directories += self._resolve_word(text)[-1:]
                self._add_word(text, WordRole.INPUT, is_public)
            elif word.role is WordRole.PROGRAM and "/" not in text:
                if path := self._finder.find_program(text):
                    self._add_path(path, WordRole.INPUT)
            else:
                self._add_word(text, word.role, is_public)

    def _resolve_word(self, text: str) -> list[str]:
        """Return what a word denotes from the run's directory, `run`, and after each `cd`."""
        if not text or len(text) > _MAX_PATH_LENGTH or "$" in text or not text.isprintable():
            return []
        text = os.path.expanduser(text)
        if text.startswith("/"):
            return [os.path.normpath(text)]
        paths = [f"run/{text}", *(f"{directory}/{text}" for directory in self._directories)]
        return list(map(os.path.normpath, paths))

    def _add_word(self, text: str, role: WordRole, is_public: bool = True) -> None:
        for path in self._resolve_word(text):
            if not path.startswith("run/"):
                # After `cd`, every word could be a path, but few are.
                may_be_absent = is_public and ("/" in text or not self._directories or "." in text)
                full_path = self._project.get_full_path(path)
                if may_be_absent or self._project.reader.stat_path(full_path):
                    self._add_path(path, role)
            elif is_public and role is not WordRole.OUTPUT:
                self._add_config_pattern(path.removeprefix("run/"))

    def _add_config_pattern(self, path: str) -> None:
        if config_dir := self._group.settings.files.config_dir:
            if re.search(r"[*?]|\[.+\]", path) or is_figure(path):
                self._config_patterns[path] = None
            elif self._project.reader.is_directory(f"{config_dir}/{path}"):
                self._config_patterns[f"{glob.escape(path)}/**"] = None

    def _add_path(self, path: str, role: WordRole) -> None:
        dest_dir, reader = self._project.dest_dir, self._project.reader
        if not path.startswith(("/", "../")):
            return
        full_path = self._project.get_full_path(path)
        is_pattern = bool(is_glob(path)) and not reader.stat_path(full_path)
        directory = os.path.dirname(re.split(r"[*?\[]", full_path)[0] if is_pattern else full_path)
        if directory == "/" and (is_pattern or not reader.stat_path(full_path)):
            return  # such as an expression of sed, or a token
        if is_system_path(full_path) or not reader.is_directory(directory):
            return
        if is_within(self._finder.resolve_directory(directory), dest_dir):
            return
        if _is_environment_directory(directory):
            return
        if role is WordRole.OUTPUT:
            versions = {path: ABSENT}
        elif is_pattern:
            versions = self._finder.list_matching_files(path)
            self._globs[path] = None
        elif (version := _read_version(self._project, path)) or not reader.stat_path(full_path):
            versions = {path: version}
        else:
            return  # a directory, a device or a socket
        for match, version in versions.items():
            self._files[match] = version or self._files.get(match, ABSENT)
            self._roles.setdefault(match, set()).add(role)
