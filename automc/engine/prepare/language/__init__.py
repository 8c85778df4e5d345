"""Loads, measures and calibrates a language model."""
