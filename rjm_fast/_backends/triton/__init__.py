"""The Triton backend. Importing it does not import Triton; making the backend does."""

from .backend import TritonBackend

__all__ = ["TritonBackend"]
