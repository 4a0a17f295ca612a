"""The environments that rlserve registers with Gymnasium."""
