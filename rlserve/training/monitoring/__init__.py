"""What a user sees of a run, and how they stop it."""
