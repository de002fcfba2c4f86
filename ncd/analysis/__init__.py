"""From per-class statistics to detectors, evidence and comparisons."""
