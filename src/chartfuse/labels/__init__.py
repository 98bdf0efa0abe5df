"""Targets from the columns and dates of the encounters table."""
