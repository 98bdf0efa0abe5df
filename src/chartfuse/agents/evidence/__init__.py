"""Links each sentence of a summary to its supporting passages, and flags unsupported text."""

from chartfuse.agents.evidence.checking import Claim, Flag, Link, check_summary

__all__ = ["Claim", "Flag", "Link", "check_summary"]
