"""The files that runs depend on: finding them, storing snapshots, and detecting their changes."""
