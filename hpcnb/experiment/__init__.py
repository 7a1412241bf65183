"""The definition of an experiment: run lists, sweeps, settings, values and dependencies."""
