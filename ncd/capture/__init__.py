"""From a PyTorch model and its batches to rows of activations."""
