"""Vocabulary parallelism: each rank holds a consecutive shard of the classes."""
