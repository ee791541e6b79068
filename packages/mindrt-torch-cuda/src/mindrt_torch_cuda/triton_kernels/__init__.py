"""Prints loop nests as Triton kernels, and compiles or interprets them. Only those last two import Triton."""
