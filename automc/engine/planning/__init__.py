"""Which trial comes next, and the time budget. Plain values only: no model, torch or Ray."""
