"""Linear probes on plain arrays: folds, passes over the rows, fits and scores."""
