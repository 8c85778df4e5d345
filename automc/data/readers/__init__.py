"""Readers of files and of Python datasets. Each returns `Examples`."""
