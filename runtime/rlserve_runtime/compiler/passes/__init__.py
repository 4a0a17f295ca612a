"""What is done to a graph before a target gets it."""
