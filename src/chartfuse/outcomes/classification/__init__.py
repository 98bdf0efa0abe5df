"""Classification: the outcome is one of a fixed set of classes."""
