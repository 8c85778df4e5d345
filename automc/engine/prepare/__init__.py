"""Loads and checks the inputs, measures the baseline, and profiles the model."""
