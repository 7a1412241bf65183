"""`advance`, the idempotent step that makes all progress: observe, decide, execute."""
