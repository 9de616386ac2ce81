"""Trains language models with cross entropy and with RJM, and compares cost and quality."""
