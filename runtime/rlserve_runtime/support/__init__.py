"""General helpers. Nothing here depends on policies."""
