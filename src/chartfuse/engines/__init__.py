"""Text or pixels in; text, probabilities or vectors out. Contains no clinical logic."""
