"""Loads a policy file and acts with it. Internal: applications import `rlserve`."""

import os

# onnxruntime reads this once, at import. Its telemetry starts a thread, writes to the user's cache
# folder and keeps a forked child from exiting.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
