"""Builds the extension modules for ``setup.py``. It needs no torch, and is not installed."""
