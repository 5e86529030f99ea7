"""Hyperparameter sweeps (`tavae tune`). This is the only package that imports Ray and Optuna.

A trial is one assignment of values to the searched settings. It has one run on each corpus.
"""

import os

# Ray reads these variables at import. Without them it contacts hosts outside the job.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="",  # otherwise Ray reports that statistics are disabled
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # loopback only, and no probe of a public address
)
