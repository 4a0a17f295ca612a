"""What an application holds: a policy, and its agents and groups."""
