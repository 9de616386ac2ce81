"""What every benchmark and experiment shares: the timer, the result file, the cache and pages."""
