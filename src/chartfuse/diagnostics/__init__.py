"""Checks of a cohort and its labels for leakage, duplicates, sample size and input shift."""
