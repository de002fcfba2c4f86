"""Measures the false alarms and the power of every statistic, on simulated data like users'."""
