"""Running the forward and backward passes of the user's code under a plan."""
