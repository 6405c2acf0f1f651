"""Iterative draw and rank sampling (Bilal et al. 2021)."""
