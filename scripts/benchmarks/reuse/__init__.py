"""Learning from a policy, from logs, and from goals. Their pages in docs/ give the figures."""
