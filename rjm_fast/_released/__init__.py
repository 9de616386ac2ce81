"""Keeps what users stored with an earlier release loadable."""

from . import modules, operators

__all__ = ["modules", "operators"]
