"""The files that `automc init` copies."""
