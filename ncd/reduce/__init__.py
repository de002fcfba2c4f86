"""Per-class statistics, computed a block of units at a time."""
