"""Step 2: runs and traces the graph, to learn its shapes and the role of each input."""
