"""Runs inside a host. Standard library only, Python 3.8 and later, shipped as source."""
