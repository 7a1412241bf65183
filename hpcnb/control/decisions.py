"""The pure part of `advance`."""

from hpcnb.control.actions import Action, FinishStep
from hpcnb.control.observations import Observations
from hpcnb.control.reconcile import decide_reconciliation
from hpcnb.control.strategies import get_strategy
from hpcnb.control.strategies.base import DispatchStrategy
from hpcnb.control.view import BackendView
lazy from hpcnb.control.watchdog_dispatch import WatchdogDispatch


def decide_actions(
    view: BackendView, observations: Observations, strategy: DispatchStrategy, may_submit: bool
) -> list[Action]:
    """Return the next actions, without I/O and without changing the arguments.

    An action either changes something or requests an observation that the decision depends on.
    The caller executes the actions and calls again, until one of them ends the step.
    """
    if not (observations.is_reconciled or observations.problem):
        return decide_reconciliation(view, observations, strategy)
    if not may_submit:
        return [FinishStep()]
    return strategy.decide_dispatch(view, observations)


def decide_successor(view: BackendView, observations: Observations) -> list[Action]:
    """Like `decide_actions`, for the step in which a watchdog only submits the next one."""
    grace_seconds = get_strategy(view.backend_name).get_grace_seconds(view.settings.dispatch)
    return WatchdogDispatch(view, observations, grace_seconds).decide_successor()
