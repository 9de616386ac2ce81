"""Builds, tests, times, tunes and sanitizes the GPU backends, offline, in one command."""
