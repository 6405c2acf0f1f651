"""Tile encoders and the tissue classifier."""
