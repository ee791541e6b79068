"""A differential fuzzer. `python -m tests.fuzz FIRST COUNT` runs any range of seeds."""
