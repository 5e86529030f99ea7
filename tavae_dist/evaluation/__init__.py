"""Evaluation that applies to every model family.

Each metric is reported with its protocol: a string that describes how it was measured. Protocols
are stored and compared across runs, so their wording is part of the stored format.
"""
