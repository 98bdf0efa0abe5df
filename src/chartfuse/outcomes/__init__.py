"""Kinds of outcome, with one package for each.

A new kind implements `base.Outcome` and `objective.Objective`, and is listed in `registry`.
"""
