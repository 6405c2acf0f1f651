"""Tissue microarrays: finding the cores, fitting their grid, and joining it to the laboratory's map."""
