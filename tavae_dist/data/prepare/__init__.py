"""Corpus preparation: locating the files, tokenizing, building the vocabulary, and caching."""
