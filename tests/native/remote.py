"""A backend whose kernels run in a child process, which may be sanitized or emulated.

The child (see serve.h) gets an exact copy of the bytes that each tensor spans, so a sanitizer
sees any access outside them.
"""

import atexit
import ctypes
import os
import struct
import subprocess
import tempfile
from pathlib import Path

import pytest

from rjm_fast._backends.cpu import native_kernels
from rjm_fast._backends.interface import Backend

from ..problems import outputs_of

HERE = Path(__file__).resolve().parent
SANITIZE = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


class ServerDiedError(RuntimeError):
    """Carries what the child printed, such as a sanitizer's report."""


def missing(reason):
    """Skip for want of a tool, except in CI, which installs them all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def _span(tensor):
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), (last + 1) * tensor.element_size()


class RemoteBackend(Backend):
    checks_targets = True

    def __init__(self, name, command):
        self.name, self.command, self.process = name, command, None
        self.kernels = native_kernels(self._call)
        atexit.register(self.close)

    def describe(self):
        return " ".join(self.command)

    def close(self):
        if self.process is not None:
            self.process.kill()
            self.process.communicate()
            self.errors.close()
            self.process = None

    def _call(self, function, record, launch):
        reply = self.exchange(launch, record)
        if function != "launch":
            return None
        failed, bad_target = reply
        return bad_target if failed else None

    def exchange(self, launch, record):
        """Have the child serve a launch; return the integers that its handler gave."""
        fields = record.fields_of(launch)
        tensors, packed = fields[0], record.pack_fields(fields)
        writable = set(map(_span, outputs_of(launch).values()))
        spans = list(dict.fromkeys(_span(x) for x in tensors if x is not None))
        slots = [0 if x is None else spans.index(_span(x)) + 1 for x in tensors]

        try:
            self._send(struct.pack("=3q", len(packed), len(slots), len(spans)))
            self._send(struct.pack(f"={len(slots)}Q", *slots), packed[8 * len(slots) :])
            for address, size in spans:
                self._send(struct.pack("=2q", size, address % 64), ctypes.string_at(address, size))
            self.process.stdin.flush()
            (count,) = struct.unpack("=q", self._receive(8))
            reply = struct.unpack(f"={count}q", self._receive(8 * count))
            returned = [self._receive(size) for _, size in spans]
        except (BrokenPipeError, EOFError):
            self.process.wait()
            self.errors.seek(0)
            report = self.errors.read().decode(errors="replace")
            self.close()
            raise ServerDiedError(report) from None
        for span, data in zip(spans, returned, strict=True):
            assert span in writable or data == ctypes.string_at(*span), "an input was changed"
        for span, data in zip(spans, returned, strict=True):
            if span in writable:
                ctypes.memmove(span[0], data, span[1])
        return reply

    def _send(self, *chunks):
        if self.process is None:
            self.errors = tempfile.TemporaryFile()  # noqa: SIM115
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self.errors
            )
        self.process.stdin.writelines(chunks)

    def _receive(self, size):
        data = self.process.stdout.read(size)
        if len(data) < size:
            raise EOFError
        return data
