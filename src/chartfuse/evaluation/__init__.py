"""Validation splits, and the tables computed from held-out predictions. Imports no model."""
