"""Figures, HTML pages and GeoJSON."""
