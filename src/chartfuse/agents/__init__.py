"""The specialist and aggregator agents, their prompts, and the check of their summaries."""
