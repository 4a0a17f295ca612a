"""`rlserve serve`: an ASGI app that answers with decisions, and keeps no agent's state. See docs/serve.md."""
