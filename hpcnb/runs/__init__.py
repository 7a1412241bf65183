"""A run's lifecycle: its state machine, dependencies, directory, script and completion tests."""
