"""`dissect`, and the calls that set stored activations beside a dissection."""
