"""SAGA's states of a single job."""

from collections.abc import Iterable
from typing import Literal

import msgspec

from hpcnb.backends.job import JobStatus

type SagaState = Literal["New", "Running", "Suspended", "Done", "Failed", "Canceled", "Unknown"]

FINAL_STATES = ("Done", "Failed", "Canceled")
# A job of several processes is in the first of these states that any of them is in.
_PRECEDENCE = ("Running", "Suspended", "Unknown", "Failed", "Canceled", "Done")


class SagaStatus(msgspec.Struct, frozen=True):
    state: SagaState
    reason: str = ""
    exit_code: int | None = None


CANCELLED_BY_USER = SagaStatus("Canceled", "cancelled by the user")


def convert_status(status: JobStatus) -> SagaStatus:
    """Return SAGA's status of one process, for which a non-zero exit is a failure."""
    if status.state == "remote":
        return SagaStatus("Unknown", status.detail)
    if status.state != "ended":
        return SagaStatus("Suspended" if status.state == "held" else "Running", status.detail)
    if status.cause == "cancelled":
        return SagaStatus("Canceled", status.detail)
    if status.exit_code == 0:
        return SagaStatus("Done", "", 0)
    return SagaStatus("Failed", status.detail, status.exit_code)


def combine_statuses(statuses: Iterable[SagaStatus]) -> SagaStatus:
    return min(statuses, key=lambda status: _PRECEDENCE.index(status.state))
