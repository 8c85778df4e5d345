"""The terminal: a search's progress, its result, and `automc inspect`."""
