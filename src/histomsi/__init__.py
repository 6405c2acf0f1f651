"""Molecular labels of colorectal cancer from H&E slides. For research, not diagnosis."""
