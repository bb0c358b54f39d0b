"""`init`: an earlier run or a policy file, as the actor that a new run starts from."""
