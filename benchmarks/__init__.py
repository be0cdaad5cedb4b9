"""Measures of rehearse's speed and memory. `python -m benchmarks` runs them."""
