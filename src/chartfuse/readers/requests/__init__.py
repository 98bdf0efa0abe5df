"""The requests of the HTTP service, each read as a cohort of one encounter."""
