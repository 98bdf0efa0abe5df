"""The study file, and the runner that joins the other parts."""
