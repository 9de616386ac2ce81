"""What ``torch.cuda`` answers: two devices, a current one, and the debug mode for syncs."""

import types
import warnings

import torch

DEVICE_COUNT = 2
_SYNC = "called a synchronizing CUDA operation"  # torch's words, so that a test fits real GPUs too


class Runtime:
    def __init__(self):
        self.current_device, self.sync_debug_mode = 0, "default"

    def exchange_device(self, index):
        previous = self.current_device
        if index >= 0:
            self.current_device = self.resolve(index).index
        return previous

    def resolve(self, device):
        """Return the device that a tensor would report, which for a GPU has an index."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return torch.device(device.type)
        if device.index is None:
            return torch.device("cuda", self.current_device)
        if device.index >= DEVICE_COUNT:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return device

    def sync(self, cause):
        if self.sync_debug_mode == "error":
            raise RuntimeError(f"{_SYNC}: {cause}")
        if self.sync_debug_mode == "warn":
            warnings.warn(f"{_SYNC}: {cause}", UserWarning, stacklevel=2)

    def answers(self):
        """Return what replaces the functions of ``torch.cuda``."""
        # All work is done at once, so there is never any to wait for.
        event = types.SimpleNamespace(synchronize=lambda: None)
        stream = types.SimpleNamespace(record_event=lambda: event)
        return {
            "is_available": lambda: True,
            "is_bf16_supported": lambda including_emulation=True: True,
            "device_count": lambda: DEVICE_COUNT,
            "current_device": lambda: self.current_device,
            "_exchange_device": self.exchange_device,  # these two serve `torch.cuda.device`
            "_maybe_exchange_device": self.exchange_device,
            "set_device": lambda device: self.exchange_device(self.resolve(device).index),
            "_lazy_init": lambda: None,
            "current_stream": lambda device=None: stream,
            "synchronize": lambda device=None: None,
            "is_current_stream_capturing": lambda: False,
            "set_sync_debug_mode": lambda mode: setattr(self, "sync_debug_mode", mode),
        }
