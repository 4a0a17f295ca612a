"""SavedModels, on TensorFlow."""
