"""Formulas of and, or and not that describe where a neuron is active."""
