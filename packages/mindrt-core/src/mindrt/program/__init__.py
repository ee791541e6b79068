"""A compiled program as data: its rows, how one is run, and how the whole is saved and opened."""
