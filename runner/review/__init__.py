"""What a reviewer does with a run: verify, replay, compare, inspect and report."""
