"""The ranks of a job, and how a model is spread over them."""
