"""Disposable hosts, and the link to the worker inside each."""
