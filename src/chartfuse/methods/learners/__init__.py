"""The learners of the built-in methods."""
