"""The command line: argument parsing and printing around the public API."""
