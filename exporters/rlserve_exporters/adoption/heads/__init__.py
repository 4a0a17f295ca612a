"""Step 5: traces each action back to its distribution's parameters."""
