"""The run's record: the front, the final measurements and the conclusion."""
