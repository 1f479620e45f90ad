"""Loops and branches over records: closure conversion, the operations, and their index checks."""
