"""Metrics, intervals and calibration, on arrays."""
