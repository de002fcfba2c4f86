"""The method on plain arrays: targets, scores, the rule, nulls and overlaps."""
