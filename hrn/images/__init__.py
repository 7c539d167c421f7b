"""Decoding photos, preprocessing them and augmenting them."""
