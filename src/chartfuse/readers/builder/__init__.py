"""Converting an opened `Source` to a `Cohort`, for training and for scoring."""
