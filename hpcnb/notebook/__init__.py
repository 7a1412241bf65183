"""The magics and the dashboard, which use only the public API."""
