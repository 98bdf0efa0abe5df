"""Distribution of one stage's items over the nodes of a Ray cluster, or the GPUs of one machine."""
