"""Steps environments with the current policy."""
