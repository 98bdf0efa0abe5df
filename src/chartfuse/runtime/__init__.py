"""Errors, settings, atomic storage, progress and timings, which every other package may use."""
