"""The update, its networks, and the executors that run it."""
