"""The simulator's exception."""

from hpcnb.errors import Error


class SimulationError(Error, ValueError):
    """An invalid trace, host table, configuration or policy."""
