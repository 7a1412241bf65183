"""The data sources, panels and controls of the `progress` widget."""
