"""SPMD partitioning: from a graph of sharded tensors to one program that every device runs."""
