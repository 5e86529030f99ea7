"""A private Ray cluster on the nodes of one job: its startup, resources and shutdown."""
