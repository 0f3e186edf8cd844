"""What every other package needs: errors, tensors, devices, random state and files."""
