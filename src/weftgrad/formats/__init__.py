"""Internal. Checkpoint formats. Programs reach them through `nn.state`."""
