from pathlib import Path

from scripts.reference import render_pages

for name, text in render_pages().items():
    (Path(__file__).parents[2] / "docs" / name).write_text(text, encoding="utf-8")
