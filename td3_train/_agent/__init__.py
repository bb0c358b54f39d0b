"""`Agent`, and the state behind it that the training loop drives."""
