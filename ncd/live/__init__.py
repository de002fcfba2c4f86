"""Evidence that needs the live model."""
