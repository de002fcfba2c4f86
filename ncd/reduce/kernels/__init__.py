"""The numba kernels. Import them late: numba takes a while to load."""
