"""What dissecting, testing and comparing need for annotations, which are concepts per sample."""
