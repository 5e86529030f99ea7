"""The LDA baseline: a topic model that generates no text."""
