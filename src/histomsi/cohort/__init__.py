"""Clinical tables, patient ids, labels, clinical coding and folds."""
