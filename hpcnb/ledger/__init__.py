"""The record of an experiment in `dest_dir/.hpcnb`. docs/ledger.md describes its files."""
