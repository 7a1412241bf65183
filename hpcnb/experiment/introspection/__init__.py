"""What a function consists of: its digest, the modules that it needs, and its pickle."""
