"""Builds, tests, sanitizes, sweeps and benchmarks the GPU backends, offline, in one command."""
