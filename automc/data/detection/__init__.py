"""Detection data: the readers of each format of boxes, and their encoding."""
