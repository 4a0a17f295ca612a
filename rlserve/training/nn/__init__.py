"""Networks as plain functions of named weights, and their optimiser."""
