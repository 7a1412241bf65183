"""Shared by all widgets and charts: the theme, HTML escaping, static output and polling."""
