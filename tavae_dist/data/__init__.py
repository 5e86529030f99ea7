"""Reading of corpus files, preparation of memory-mapped token arrays, and batch sampling."""
