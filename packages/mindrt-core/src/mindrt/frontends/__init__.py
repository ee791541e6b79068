"""Readers of models. Each ends in the IR, and its own semantics stop there."""
