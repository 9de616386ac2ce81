"""The timings and the training experiments."""

import os

# TRL reports each trainer that is built to the Hub, and a benchmark builds many.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
