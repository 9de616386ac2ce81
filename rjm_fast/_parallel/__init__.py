"""Vocabulary parallelism: each rank holds a consecutive slice of the classes."""
