"""Studies on the public API. Run one from a checkout with `python -m experiments.NAME`."""
