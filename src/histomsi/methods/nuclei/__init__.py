"""Finding, typing and learning nuclei."""
