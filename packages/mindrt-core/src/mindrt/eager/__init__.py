"""Tensors whose operators run at once, without actors."""
