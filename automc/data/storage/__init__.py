"""Where decoded inputs are kept: in memory, or in a file on disk."""
