"""The objects that an application uses: a policy, its agents and its groups."""
