"""Step 6: rewrites the network at rlserve's opset, for any batch size."""
