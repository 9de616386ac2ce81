"""What every benchmark and experiment shares: the turns, the result file, the cache and pages."""
