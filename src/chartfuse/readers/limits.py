"""Size limits that no real extract reaches. Larger input is rejected before it exhausts memory."""

MAX_NOTE_BYTES = 10_000_000
"""A longer note makes its chart invalid."""
MAX_CELL_BYTES = 30_000_000
"""A longer cell makes its file invalid."""
MAX_LINE_CHARACTERS = 40_000_000
MAX_COLUMNS = 20_000
MAX_EXPANSION_RATIO = 300
"""The largest ratio of uncompressed to compressed size, beyond EXPANSION_EXEMPT_BYTES."""
EXPANSION_EXEMPT_BYTES = 100_000_000
MAX_SHEET_CELLS = 50_000_000
MAX_JSON_BYTES = 500_000_000
"""The size of one JSON document, such as a FHIR Bundle."""
MAX_PIXELS = 100_000_000
