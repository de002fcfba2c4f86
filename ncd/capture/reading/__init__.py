"""From a layer's tensor to its items' rows."""
