"""Exports a TensorFlow network. TensorFlow's results are what the file is verified against."""
