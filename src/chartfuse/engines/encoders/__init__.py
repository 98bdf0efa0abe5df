"""Text encoders: token windows in, hidden states out."""
