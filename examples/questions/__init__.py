"""Three questions about real models, each answered in a few lines."""
