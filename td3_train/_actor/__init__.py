"""The one description of an actor, and its parts. None of it needs torch."""
