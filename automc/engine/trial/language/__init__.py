"""A language model's trial, in its worker."""
