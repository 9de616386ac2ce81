"""Counts the times that the host waits for a GPU, real or simulated."""

import contextlib
import warnings

import torch


@contextlib.contextmanager
def sync_debug_mode(mode):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def counted_syncs():
    """Yield a list, which has a message for each sync once the block has ended."""
    syncs = []
    with sync_debug_mode("warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield syncs
    messages = [str(warning.message) for warning in caught]
    syncs += [message for message in messages if "synchronizing CUDA operation" in message]
