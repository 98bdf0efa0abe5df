"""One feature extractor for each kind of input. `features.union` combines them."""
