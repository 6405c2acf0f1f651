"""Molecular labels of colorectal cancer from H&E slides. For research, not diagnosis."""

__version__ = "0.1.0"
