"""Converts a cohort to arrays: structured facts, n-grams, and text, entity and image vectors."""
