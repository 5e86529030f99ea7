"""LDA, sentence clustering, and the topic assignments that models train on."""
