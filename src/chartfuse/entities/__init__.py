"""Mentions of clinical entities in notes, from annotations or from a tagger."""
