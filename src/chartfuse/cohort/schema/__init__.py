"""The `InputSchema`: how a model's training data was read, applied to new charts."""
