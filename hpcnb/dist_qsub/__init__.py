"""The reader of results directories that dist_qsub created, which have no ledger."""
