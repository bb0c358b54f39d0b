"""Text and NumPy logs, as people save them, read as tables of numbers."""
