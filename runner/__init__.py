"""Run a draft on a disposable host, and get a receipt for it."""
