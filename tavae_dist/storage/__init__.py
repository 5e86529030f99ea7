"""Run and sweep directories, their records, and the database that indexes them."""
