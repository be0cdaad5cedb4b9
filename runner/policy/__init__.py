"""Tool rules, and the decision on each call. No I/O."""
