"""Devices, under the module path that tinygrad programs import."""

from weftgrad.runtime.device import Device

__all__ = ["Device"]
