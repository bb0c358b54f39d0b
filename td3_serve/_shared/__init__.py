"""What every other part may use: errors, files, and observations as arrays."""
