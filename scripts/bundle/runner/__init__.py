"""The program behind the GPU bundle's `run`. `parts.py` says what it runs, and in which order."""
