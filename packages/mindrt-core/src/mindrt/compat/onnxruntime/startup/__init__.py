"""Holds only `sitecustomize`, since all that is here can be imported by a process that inherits `install()`."""
