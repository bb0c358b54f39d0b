"""Writing policy files: the graph, its contract, TorchScript and C."""
