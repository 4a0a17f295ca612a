"""Shows a run's progress and statistics, and handles the signals that stop it."""
