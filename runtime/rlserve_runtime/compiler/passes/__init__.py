"""The passes that transform a graph before a target generates code."""
