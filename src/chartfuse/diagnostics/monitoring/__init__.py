"""Comparisons of new encounters with those that a model was trained on, period by period."""
