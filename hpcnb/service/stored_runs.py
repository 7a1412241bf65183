"""Submitted runs in the form in which a request defines them."""

from hpcnb.experiment.definitions import RunDefinition
from hpcnb.ledger.records import RunSpec
from hpcnb.ledger.state import LedgerState


def define_stored_run(state: LedgerState, spec: RunSpec, settings_index: int = 0) -> RunDefinition:
    """A function is only named, by the text of its stored program."""
    return RunDefinition(
        spec.run, spec.name, spec.seed, state.get_program(spec).command, spec.parameters,
        spec.as_typed, spec.after, settings_index,
    )  # fmt: skip
