"""The method on plain arrays: scores, the rule, nulls and overlaps."""
