"""Judging an actor or a policy file: episodes, videos and learning curves."""
