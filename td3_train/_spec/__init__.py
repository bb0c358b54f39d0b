"""A spec: what lies between a robot and a network, and putting it into a graph."""
