"""Checks and explanations of a cohort or a model."""
