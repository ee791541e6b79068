"""Prints loop nests as vector code: `arithmetic` has the instructions, `steps` the body, and `nests` the loops."""
