"""What is learnt from: the replay buffer, n-step windows, statistics and logged data."""
