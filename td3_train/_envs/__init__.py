"""Making envs, learning what they say of themselves, and stepping every kind as a batch."""
