"""Resolving and checking each requested run's settings, before anything is changed."""

import os
import shutil
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from hpcnb.backends import load_backend
from hpcnb.backends.base import Backend, Unreachable
from hpcnb.backends.job import check_rank_count
from hpcnb.control.job_description import describe_engine_job
from hpcnb.control.site_settings import apply_profile, load_profile
from hpcnb.control.strategies import get_strategy
from hpcnb.errors import Error
from hpcnb.experiment.definitions import DefinitionBatch, RunDefinition
from hpcnb.experiment.settings import FILE_SETTING_KEYS, AllocationSettings, FileSettings, Settings
from hpcnb.ledger.records import RunSources, SettingsGroup, SettingsRecord, Site, Submission
from hpcnb.ledger.store import Ledger
from hpcnb.runs.limits import check_limit_settings
from hpcnb.service.sources.images import check_container_settings, check_interpreter_is_mountable
from hpcnb.service.sources.project import Project, find_edited_columns
from hpcnb.service.sources.snapshot import Snapshot, scan_config_dir
from hpcnb.system.files import expand_path, resolve_path
lazy from hpcnb.control.stage_in import check_staging_support

type _ResolvedGroup = tuple[SettingsGroup, Snapshot | None]


class ResolvedRun(msgspec.Struct, gc=False):
    definition: RunDefinition
    group: SettingsGroup
    snapshot: Snapshot | None  # None if there is no config_dir, or a stored snapshot is kept
    sources: RunSources | None = None  # unless these are kept too, planning finds them


def find_enclosing_run(ledger: Ledger) -> int | None:
    """Return the index of the run that is making this call, if it belongs to this experiment."""
    if os.environ.get("HPCNB_DEST_DIR") != ledger.dest_dir:
        return None
    return ledger.state.run_indexes.get(os.environ.get("HPCNB_RUN", ""))


def build_sample_submission(settings: Settings, count: int = 1) -> Submission:
    """Return a submission that is only described, for a check or a preview."""
    uses_pool = get_strategy(settings.allocation.backend).uses_pool(settings.allocation)
    return Submission("TAG", "pool" if uses_pool else "runs", 0, 0, count)


class SettingsResolver:
    """Merges the layers of settings. It scans each config_dir and queries each site once."""

    def __init__(
        self, project: Project, batch: DefinitionBatch, overrides: Mapping[str, Any], dry_run: bool
    ) -> None:
        self._project, ledger = project, project.ledger
        if os.path.exists(ledger.dest_dir) and not os.path.isdir(ledger.dest_dir):
            raise Error(f"dest_dir {ledger.dest_dir} is not a directory")
        self._ledger, self._batch, self._dry_run = ledger, batch, dry_run
        self._overrides = dict(overrides)
        self._profile = load_profile()
        self._snapshots: dict[FileSettings, Snapshot] = {}
        self._shares_files_by_backend: dict[str, bool] = {}
        self._sites: dict[str, Site] = {}
        self._groups: dict[tuple[object, ...], _ResolvedGroup] = {}
        self._keyed_objects: list[object] = []  # keeps the ids in the keys unique

    def resolve_run(
        self,
        definition: RunDefinition,
        base_group: SettingsGroup | None = None,
        rescan: bool = True,
        defaults: Mapping[str, Any] = frozendict(),
    ) -> ResolvedRun:
        """`base_group` has the settings that this run, or the run that submits it, had.

        Unless `rescan`, its snapshot is kept too, provided that no other config_dir is requested.
        `defaults` are settings between the profile and the columns, for a run with no base.
        """
        if (key := (definition.settings_index, id(base_group), id(defaults))) not in self._groups:
            self._keyed_objects.append((base_group, defaults))
            columns = self._batch.column_settings[definition.settings_index]
            self._groups[key] = self._resolve_group(columns, base_group, rescan, defaults)
        group, snapshot = self._groups[key]
        if group.stored_settings.shared_files is False:
            check_staging_support(group.settings, bool(definition.function))
        if definition.function and group.stored_settings.container_image:
            check_interpreter_is_mountable()
        return ResolvedRun(definition, group, snapshot)

    def use_stored_files(
        self, run: ResolvedRun, stored_group: SettingsGroup, sources: RunSources
    ) -> ResolvedRun:
        """Return the run with the snapshot and the sources that it was submitted with."""
        if (key := (id(run.group), stored_group.snapshot)) not in self._groups:
            self._groups[key] = replace(run.group, snapshot=stored_group.snapshot), None
        return ResolvedRun(run.definition, *self._groups[key], sources)

    def _resolve_group(
        self,
        columns: dict[str, Any],
        base_group: SettingsGroup | None,
        rescan: bool,
        defaults: Mapping[str, Any],
    ) -> _ResolvedGroup:
        project, inherited = self._project, dict(defaults)
        requested, keywords = columns | self._overrides, inherited | self._overrides
        project_directory = project.working_directory
        if base_group:
            inherited, keywords = base_group.settings.to_values(), base_group.keywords
            del inherited["cpr"], inherited["resubmit"]
            project_directory = project.locate_project_directory(base_group)
            if rescan:
                current_files = project.find_current_settings(base_group, columns)
                inherited["config_dir"] = config_dir = current_files.config_dir
                inherited["container_image"] = current_files.container_image
                rescan = not config_dir or os.path.isdir(config_dir)
            edits = find_edited_columns(base_group, columns)
            columns, requested = base_group.columns | edits, edits | self._overrides
            if requested.get("backend", inherited["backend"]) != inherited["backend"]:
                for key in (*self._profile.backends.get(inherited["backend"], {}), "shared_files"):
                    inherited.pop(key, None)
        settings = self._build_settings(inherited | requested, is_new=not base_group)
        _check_checkpoint_settings(settings)
        check_limit_settings(settings, requested.keys())
        settings = self._adapt_to_backend(settings)
        snapshot = None
        if base_group and not rescan and requested.keys().isdisjoint(FILE_SETTING_KEYS):
            snapshot_name = base_group.snapshot
        else:
            snapshot = self._scan_snapshot(settings.files)
            snapshot_name = snapshot.name if snapshot else ""
        site = self._query_site(settings.allocation)
        stored_settings = SettingsRecord.from_settings(settings)
        group = SettingsGroup(
            stored_settings, snapshot_name, site, columns, project_directory, keywords
        )
        return group, snapshot

    def _build_settings(self, overrides: dict[str, Any], is_new: bool) -> Settings:
        values = apply_profile(self._profile, overrides) | {"dest_dir": self._ledger.dest_dir}
        if class_features := self._profile.classes.get(values.get("class_pref", "")):
            features = [*values.get("feature", "").split(","), *class_features.split(",")]
            values["feature"] = ",".join(filter(None, dict.fromkeys(features)))
        if values.get("config_dir") or (is_new and os.path.isdir("config")):
            values["config_dir"] = resolve_path(values.get("config_dir") or "config")
        if image := values.get("container_image"):  # a link is kept, since its target may change
            values["container_image"] = os.path.abspath(expand_path(image))
        values["directives"] = tuple(values.get("directives", ()))  # a decoded request has a list
        return Settings.from_values(values)

    def _adapt_to_backend(self, settings: Settings) -> Settings:
        """Detect whether files are shared, and reject what the backend cannot satisfy."""
        allocation, strategy = settings.allocation, get_strategy(settings.allocation.backend)
        strategy.check_settings(allocation)
        check_rank_count(allocation.ranks_per_node, allocation.ppn)
        check_container_settings(settings, not (strategy.uses_compute_nodes or self._dry_run))
        backend = load_backend(allocation.backend, os.environ, allocation.scheduler_bin)
        if "shared_files" not in backend.supports:
            if allocation.requires_file_staging:
                raise Error(f"the {allocation.backend} backend does not support shared_files=False")
        elif allocation.shared_files is None:
            shares_files = self._query_shared_files(allocation.backend, backend)
            settings = replace(settings, allocation=replace(allocation, shared_files=shares_files))
        submission, request = (
            build_sample_submission(settings),
            strategy.get_job_allocation(settings),
        )
        backend.check(
            describe_engine_job(self._ledger.dest_dir, submission, "job", request, "sh", {})
        )
        return settings

    def _query_shared_files(self, backend_name: str, backend: Backend) -> bool:
        if backend_name not in self._shares_files_by_backend:
            try:
                self._shares_files_by_backend[backend_name] = backend.shares_files()
            except Unreachable as error:
                if not self._dry_run:
                    raise _build_unreachable_error(backend_name, error) from None
        return self._shares_files_by_backend.get(backend_name, True)

    def _scan_snapshot(self, settings: FileSettings) -> Snapshot | None:
        if not settings.config_dir:
            if settings.inputs:
                raise Error("inputs names files of config_dir, but there is no config_dir")
            return None
        if settings not in self._snapshots:
            project, source = self._project, settings.config_dir
            lister = project.get_lister(source, settings.inputs)
            self._snapshots[settings] = scan_config_dir(
                source, project.dest_dir, lister, settings.source_files, project.reader
            )
        return self._snapshots[settings]

    def _query_site(self, allocation: AllocationSettings) -> Site:
        if (name := allocation.backend) not in self._sites:
            groups = (*plan.groups for plan in self._ledger.state.plans.values())
            stored_sites = [group.site for group in groups if group.stored_settings.backend == name]
            self._sites[name] = stored_sites[-1] if stored_sites else Site()
            if not stored_sites or find_enclosing_run(self._ledger) is None:
                try:
                    backend = load_backend(name, os.environ, allocation.scheduler_bin)
                    self._sites[name] = backend.site()
                except Unreachable as error:
                    if not (stored_sites or self._dry_run):
                        raise _build_unreachable_error(name, error) from None
        return self._sites[name]


def _build_unreachable_error(backend_name: str, error: Unreachable) -> Error:
    return Error(
        f"{backend_name} can't be reached, so nothing was submitted: {error}. "
        "To run on this machine, pass backend='local'"
    )


def _check_checkpoint_settings(settings: Settings) -> None:
    if settings.execution.checkpoint != "dmtcp":
        return
    if settings.execution.scratch:
        raise Error("checkpoint dmtcp cannot be used with scratch, whose paths differ each time")
    if settings.allocation.nodes > 1:
        raise Error("checkpoint dmtcp works on one node only")
    if not shutil.which("dmtcp_launch"):
        raise Error("checkpoint dmtcp needs dmtcp_launch on PATH when you submit")
