"""Prediction methods: the registry, the learners, and the model that calibrates and saves them."""
