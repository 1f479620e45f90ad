"""Internal. Takes a graph and gives a Plan. Start with the table of passes in `pipeline.py`."""
