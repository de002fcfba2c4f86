"""A pretrained multilingual transformer, dissected by traits of parts of speech."""
