"""Training a quadruped to follow a joystick, beside PPO."""
