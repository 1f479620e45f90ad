"""Internal. Files: checkpoints and downloads. Programs reach them by `nn.state` and `helpers`."""
