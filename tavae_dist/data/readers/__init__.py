"""Readers of the texts and labels in text, CSV, JSON Lines, Excel and Parquet files."""
