"""Internal. Runs plans: buffers, the device interface, caches and counters."""
