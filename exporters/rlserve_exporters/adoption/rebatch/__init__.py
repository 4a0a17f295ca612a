"""Step 6: rewrites the network at our opset, for any batch size."""
