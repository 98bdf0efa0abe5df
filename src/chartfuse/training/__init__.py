"""The PyTorch training loop and LoRA."""
