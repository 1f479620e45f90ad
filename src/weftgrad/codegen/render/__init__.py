"""Internal. Turns kernel IR into source text."""
