"""Runs kernel IR for any target, with NumPy."""
