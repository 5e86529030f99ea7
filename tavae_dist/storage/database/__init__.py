"""The SQLite or PostgreSQL index of run and sweep directories."""
