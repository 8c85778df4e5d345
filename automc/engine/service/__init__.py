"""Detached searches: Ray Jobs, status and stopping."""
