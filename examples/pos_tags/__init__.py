"""A pretrained multilingual transformer, dissected by the features and parts of speech of words."""
