"""A run: its set-up, loop, folder, checkpoints and metrics."""
