"""Internal. Takes a graph and gives a Plan. `pipeline.py` shows the stages in order."""
