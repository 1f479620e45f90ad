"""Internal. The `weftgrad` command."""
