"""One agent with no tuning, on every suite."""
