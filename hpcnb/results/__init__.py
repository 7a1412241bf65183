"""Readers of what runs produce: tables, return values and logs."""
