"""Checks of the packaging, for maintainers."""
