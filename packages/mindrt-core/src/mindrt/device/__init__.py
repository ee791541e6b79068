"""The contracts between core and a backend."""
