"""The scheduler simulator: replay a trace of jobs on a set of hosts, under a policy."""

lazy from hpcnb.sim.config import Config
lazy from hpcnb.sim.cook_config import read_config
lazy from hpcnb.sim.custom_policy import Cluster
lazy from hpcnb.sim.errors import SimulationError
lazy from hpcnb.sim.experiments import trace_of
lazy from hpcnb.sim.forecasting import Forecast, forecast
lazy from hpcnb.sim.generator import generate
lazy from hpcnb.sim.host_table import hosts, read_hosts
lazy from hpcnb.sim.readers import read_trace
lazy from hpcnb.sim.result import Result, read_result
lazy from hpcnb.sim.simulation import simulate, sweep
lazy from hpcnb.sim.views.comparison_view import compare

__all__ = [
    "Cluster",
    "Config",
    "Forecast",
    "Result",
    "SimulationError",
    "compare",
    "forecast",
    "generate",
    "hosts",
    "read_config",
    "read_hosts",
    "read_result",
    "read_trace",
    "simulate",
    "sweep",
    "trace_of",
]
