"""Expansion of studies into runs, and the submission, supervision and cancellation of runs."""
