"""Parsers that convert a column of cells to text, numbers, results, times or identifiers."""
