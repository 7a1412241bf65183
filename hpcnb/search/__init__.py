"""Sampling and pruning, from the ledger. Only `studies` imports Optuna, and with it NumPy."""
