"""`rlserve check`: the file, its contract, its environment and its behaviour."""
