"""Scores and nulls for concepts per sample, all of which follow from sums over the samples."""
