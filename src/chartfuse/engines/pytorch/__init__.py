"""The `transformers` engine: decoders and vision models in PyTorch."""
