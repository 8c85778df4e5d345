"""The tasks of text encoders."""
