"""The sampling rule, written three times on purpose. They share no arithmetic, so each verifies the others."""
