"""The back end of `torch.compile(model, backend="weftgrad")`.

Dynamo captures and guards the Python, and AOTAutograd differentiates it. What arrives here is a
functional graph of ATen operators, in which a fake tensor gives each value's type and strides.

    backend.py -> splitting.py -> regions (lowering.py, operators/), and steps that torch runs
"""
