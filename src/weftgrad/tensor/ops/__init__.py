"""The methods of Tensor, one mixin for each family. `tensor/tensor.py` lists them."""
