"""Operating-system primitives: files, processes, units and logging."""
