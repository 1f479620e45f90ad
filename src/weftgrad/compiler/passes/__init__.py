"""The graph passes, one to a file. `pipeline.PASSES` has their order."""
