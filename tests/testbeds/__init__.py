"""Real services for the tests. Each module is a pytest plugin that starts a private one, and removes it afterwards."""
