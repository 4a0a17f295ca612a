"""Exports a TensorFlow network, and verifies the file against TensorFlow's results."""
