"""HTML pages and terminal output, rendered from the tables that `chartfuse.evaluation` computes."""
