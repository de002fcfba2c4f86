"""Trial passes, which show whether an item's rows are its own."""
