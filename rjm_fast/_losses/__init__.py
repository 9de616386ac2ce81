"""One file for each loss. `loss.py` says what a loss is."""
