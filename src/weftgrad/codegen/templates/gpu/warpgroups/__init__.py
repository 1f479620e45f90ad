"""Templates for Hopper, where one thread feeds tiles to warpgroups that multiply them.

In reading order: `matrices`, `pipeline`, `epilogue`, `contraction`; and for attention `blocks`,
`attention` and `gradients`.
"""
