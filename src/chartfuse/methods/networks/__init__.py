"""PyTorch networks that map batches of features to each label's raw scores.

The attribute names of modules are the parameter names in saved models, so they must not change.
"""
