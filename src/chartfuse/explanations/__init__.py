"""Attributions of a model's risk to its inputs."""
