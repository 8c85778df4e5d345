"""Turns the examples that were read into a model's inputs and targets."""
