"""Internal. One folder per kind of device, each with an `open_backend(index)`.

`runtime/backend.py` has the protocols that they implement. `null/` is the smallest whole example.
"""
