"""The launcher of a function run whose worker was forked from a template."""

from hpcnb.engine.allocation import Allocation
from hpcnb.engine.grant import ResourceGrant
from hpcnb.engine.launchers import Launcher, RunProcess
from hpcnb.engine.output_relay import OutputRelay
from hpcnb.engine.preload.messages import StartRuns
from hpcnb.engine.preload.template_client import Slot
from hpcnb.engine.preload.template_pool import TemplatePool
from hpcnb.ledger.manifest import RunAssignment
from hpcnb.runs.layout import CALL_VARIABLE
from hpcnb.runs.variables import PARAMETERS_VARIABLE, format_parameters_json
from hpcnb.system import process_tags

_MAX_PARAMETERS_LENGTH = 2**14  # in characters, so that the request fits in one message


def build_call_variables(
    assignment: RunAssignment, variables: dict[str, str], call_text: str
) -> dict[str, str] | None:
    """Add to a segment's `variables` those that `command.sh` would set. None means too long."""
    if len(parameters_text := format_parameters_json(assignment.spec)) > _MAX_PARAMETERS_LENGTH:
        return None
    variables["PWD"], variables["seed"] = variables["HPCNB_RUN_DIR"], str(assignment.spec.seed)
    variables[PARAMETERS_VARIABLE], variables[CALL_VARIABLE] = parameters_text, call_text
    return variables


def create_fork_launcher(
    allocation: Allocation,
    assignment: RunAssignment,
    grant: ResourceGrant,
    variables: dict[str, str],
) -> ForkLauncher | None:
    """Return None if the run needs a new interpreter."""
    environment, bash = allocation.get_run_environment(assignment.environment)
    pool = allocation.get_template_pool()
    if not (slot := pool.acquire_slot(assignment, environment, bash, grant.variables)):
        return None
    execution = assignment.group.settings.execution
    is_reusable = execution.reuse_workers and not execution.telemetry  # that measures a process
    request = StartRuns(
        slot.pid, [variables], grant.cpu_ids, is_reusable, slot.template.needs_report
    )
    return ForkLauncher(pool, slot, request)


class ForkLauncher(Launcher):
    def __init__(self, pool: TemplatePool, slot: Slot, request: StartRuns) -> None:
        self.pool, self.slot, self.request = pool, slot, request
        self.event_descriptor = slot.event_descriptor

    def get_environment(self) -> dict[str, str]:
        return self.slot.template.environment | self.request.run_variables[0]

    def send_request(self, *descriptors: int) -> None:
        self.first_pid = process_tags.read_last_pid()
        self.slot.start_runs(self.request, descriptors)

    def start_process(self, relay: OutputRelay) -> RunProcess:
        self.send_request(relay.write_end)
        return self.slot

    def is_process_retained(self) -> bool:
        return self.slot.is_worker_idle

    def release_process(self, was_signalled: bool) -> None:
        self.pool.release_slot(self.slot, not was_signalled and self.slot.exit_code is not None)
