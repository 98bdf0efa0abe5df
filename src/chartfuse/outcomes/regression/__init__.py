"""A number, predicted as an estimate with a 90% interval."""
