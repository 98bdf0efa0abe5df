"""A time to an event, with censoring, several causes and several horizons."""
