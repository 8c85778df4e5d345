"""Latency: of whole files, and of single layers."""
