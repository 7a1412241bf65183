"""Telemetry's sampler and logger, which run on compute nodes without NumPy or pandas."""
