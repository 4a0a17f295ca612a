"""What a graph is turned into."""
