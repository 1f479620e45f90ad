"""Shows what a program compiles and runs: `weftgrad viz`, `weftgrad profile` and VIZ=1.

`recording` listens, with `lines`, `timing` and `memory`, and keeps what `compiled` describes.
`attribution`, `recompiles` and `summary` explain that. `profile` and `page` report it.
"""
