"""Turns a network and a description of it into a policy file. Internal: applications import `rlserve`."""
