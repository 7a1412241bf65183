"""Charts and the live widget of a job's telemetry."""
