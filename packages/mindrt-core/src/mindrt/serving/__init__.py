"""Runs as their callers see them: feeds, one run from end to end, `submit`, and the Tensor that holds a result."""
