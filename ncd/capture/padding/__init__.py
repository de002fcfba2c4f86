"""Finds a batch's padding, and cuts it from the inputs."""
