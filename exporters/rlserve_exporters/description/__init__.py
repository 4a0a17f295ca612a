"""What a policy is apart from its network, and how a spec connects the two."""
