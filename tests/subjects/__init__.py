"""Every backend, and every variant of one, that the conformance suite runs on."""

from . import cpu, cuda, triton
from .subject import Subject

SUBJECTS = [Subject("torch", public=True), *cpu.SUBJECTS, *triton.SUBJECTS, *cuda.SUBJECTS]
