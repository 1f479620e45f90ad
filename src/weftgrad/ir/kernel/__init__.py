"""Kernel IR: statements, and their printer, parser, verifier and cost model."""
