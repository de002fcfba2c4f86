"""Every layer of many tiny `transformers` models, compared with its items run alone."""
