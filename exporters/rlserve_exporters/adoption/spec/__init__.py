"""Step 4: merges the user's spec with what is known, and checks it against the graph."""
