"""Fronts through which other libraries use mindrt."""
