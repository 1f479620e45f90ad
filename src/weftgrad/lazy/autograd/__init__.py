"""Reverse-mode differentiation over records: the backward pass, and a VJP for each primitive."""
