"""The rules that each torch call of a step passes through: the policy's own casts, and the repairs."""
