"""Heads: models that are fitted on blocks of feature columns, one label at a time."""
