"""Chart review: answers to questions about the notes, each with its quote."""
