"""TA-VAE, a variational autoencoder of sentences with a sequence latent and a topic latent.

Symbols, section numbers and equation numbers are the paper's. Start reading at `model.py`.
"""
