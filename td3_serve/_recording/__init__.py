"""Writing a runner's steps to a file, and reading them back."""
