"""Questions about precision, answered with the public Trainer: diagnose, tune and the sweep report."""
