"""What `td3 bench` measures."""
