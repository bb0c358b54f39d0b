"""ROS 2: a policy's terms bound to topics, in a bag or in a running node."""
