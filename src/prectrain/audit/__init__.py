"""An fp32 shadow of a forward and backward pass, and what its differences from the real pass mean."""
