"""`rlserve eval` in an environment."""
