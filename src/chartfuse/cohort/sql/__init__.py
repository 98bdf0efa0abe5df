"""The SQL expressions of `where` and `derive`, evaluated on cells that are still text."""
