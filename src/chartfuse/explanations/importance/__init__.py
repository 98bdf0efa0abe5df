"""What drives a model over a cohort: permutation importance on held-out rows, and effect curves."""
