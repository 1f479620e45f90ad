"""Warp-specialised templates for Hopper: a producer thread loads tiles by TMA, the copy engine.

Consumer warpgroups multiply them with `wgmma`.

In reading order: `matrices`, `pipeline`, `epilogue`, `contraction`; and for attention `blocks`,
`attention` and `gradients`.
"""
