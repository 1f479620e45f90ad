"""Matrix factorisations over the last two axes, written with tensors. `weftgrad.linalg` is public.

Each is a loop over blocks of columns, around a loop over the columns of one block. Most of the
arithmetic is then in one matrix product for each block, and a larger matrix has no more kernels.
A loop's shapes are fixed, so masks stand for the parts that shrink.

No gradient passes through the loops. Each function has a custom VJP, from its own results.
`blocks.py` has what they share, and `cholesky.py` is the one to read first.
"""
