"""CTERM-GAN, a conditional text GAN with a syntax discriminator and a semantic discriminator.

Symbols, section numbers and equation numbers are the paper's. Start reading at `model.py`.
"""
