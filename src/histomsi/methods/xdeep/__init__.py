"""Multimodal xDEEP-MSI (Bustos et al. 2022)."""
