"""The converters, by family. Importing a module registers those in it."""
