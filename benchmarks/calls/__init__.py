"""Every public call and command, at three sizes, from memory and from disk."""
