"""Internal. Takes a Plan and runs it on devices. `function.py` is the place to start.

    Plan --loading--> Executable --function--> CompiledFunction --bind--> Run

`programs` compiles the kernels, `scheduler` turns the steps into batches of `commands`, and a
`backend` links and submits those. `buffer` has the memory, and `interrupts` keeps signals out.
"""
