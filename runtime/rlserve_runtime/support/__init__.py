"""What the rest is built on. Nothing here knows of policies."""
