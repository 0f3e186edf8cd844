"""Making the user's code hold under a policy: repairing calls, and finding what rounding has damaged."""
