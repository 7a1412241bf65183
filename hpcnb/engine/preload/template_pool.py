"""The templates and slots of one engine."""

import threading
from collections.abc import Hashable

from hpcnb.engine.preload.template_client import Slot, Template, TemplateUnavailableError
from hpcnb.engine.preload.template_command import can_fork_run, render_template_script
from hpcnb.ledger.manifest import RunAssignment
from hpcnb.ledger.paths import get_ledger_path, get_module_snapshot_path
from hpcnb.runs.script import PARENTS_MODULE, takes_parent_runs
from hpcnb.system.log import log_debug
from hpcnb.system.processes import OWNER_VARIABLE

_MAX_UNUSED_TEMPLATES = 4
_MAX_SLOT_ATTEMPTS = 3


class TemplatePool:
    """There are never more slots than there have been concurrent runs. It is thread-safe."""

    def __init__(self, dest_dir: str, job: str) -> None:
        self._dest_dir, self._job = dest_dir, job
        self._lock = threading.Lock()
        self._templates: dict[Hashable, Template | None] = {}  # None if runs cannot be forked
        self._slot_counts: dict[Template, int] = {}
        self._idle_slots: list[Slot] = []  # the least recently used first

    def _create_template(
        self, assignment: RunAssignment, environment: dict[str, str], bash: str
    ) -> Template | None:
        if not can_fork_run(assignment):
            return None
        dest_dir = self._dest_dir
        # The working directory has no modules, and is not the run's: that may become a backup.
        script = f"cd / || exit\n{render_template_script(assignment)}"
        variables = {OWNER_VARIABLE: f"{self._job}/.template/", "HPCNB_DEST_DIR": dest_dir}
        modules = assignment.sources.modules.values()
        return Template(
            [bash, "-c", script],
            environment | variables,
            get_ledger_path(dest_dir, "private", assignment.program.function),
            [get_module_snapshot_path(dest_dir, path, version) for path, version in modules],
            f"{PARENTS_MODULE}:read_own_parents" if takes_parent_runs(assignment) else "",
        )

    def acquire_slot(
        self,
        assignment: RunAssignment,
        environment: dict[str, str],
        bash: str,
        granted_variables: dict[str, str],
    ) -> Slot | None:
        """Return a slot whose worker is waiting, or None if the run needs a new interpreter."""
        settings, spec = assignment.group.settings, assignment.spec
        # Libraries read their thread counts and their devices as they are imported.
        key = (
            assignment.python, assignment.environment, assignment.program.function,
            assignment.group.snapshot, *assignment.sources.modules.values(),
            takes_parent_runs(assignment), settings.allocation, settings.execution,
            *granted_variables.items(),
        )  # fmt: skip
        with self._lock:
            if key not in self._templates:
                self._close_unused_templates()
                environment = environment | granted_variables
                self._templates[key] = self._create_template(assignment, environment, bash)
            if not (template := self._templates[key]):
                return None
            slot = self._pop_idle_slot(template)
        template.register_objects(
            spec.objects and get_ledger_path(self._dest_dir, "private", spec.objects)
        )
        try:
            return self._await_worker(template, slot)
        except (TemplateUnavailableError, OSError) as error:
            log_debug("each run of %s starts its own interpreter: %s", spec.name, error)
            with self._lock:
                self._templates[key] = None
                self._slot_counts[template] -= 1
            template.close_template()
            return None

    def _await_worker(self, template: Template, slot: Slot | None) -> Slot:
        if slot and (slot.is_worker_idle or slot.generation == template.generation):
            if slot.await_worker():
                return slot
        for _ in range(_MAX_SLOT_ATTEMPTS):
            if slot:
                slot.close_slot()
            if (slot := template.create_slot()).await_worker():
                return slot
        raise TemplateUnavailableError("its workers exit as they start")

    def _pop_idle_slot(self, template: Template) -> Slot | None:
        for index in reversed(range(len(self._idle_slots))):
            if self._idle_slots[index].template is template:
                return self._idle_slots.pop(index)
        self._slot_counts[template] = self._slot_counts.get(template, 0) + 1
        if self._idle_slots:  # its worker may hold the memory or the GPU that this run was given
            self._discard_slot(self._idle_slots.pop(0))
        return None

    def _discard_slot(self, slot: Slot) -> None:
        slot.close_slot()
        self._slot_counts[slot.template] -= 1

    def _close_unused_templates(self) -> None:
        unused_items = [
            (key, template)
            for key, template in self._templates.items()
            if template and not self._slot_counts.get(template)
        ]
        for key, template in unused_items[:-_MAX_UNUSED_TEMPLATES]:
            template.close_template()
            del self._templates[key], self._slot_counts[template]

    def release_slot(self, slot: Slot, is_intact: bool) -> None:
        with self._lock:
            if is_intact:
                self._idle_slots.append(slot)
            else:
                self._discard_slot(slot)

    def close_pool(self) -> None:
        for slot in self._idle_slots:
            slot.close_slot()
        for template in filter(None, self._templates.values()):
            template.close_template()
