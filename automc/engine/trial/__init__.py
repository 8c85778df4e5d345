"""One trial, in its worker."""
