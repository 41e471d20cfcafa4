"""What the adapters for stock engines share. Only host_state and answers use PyTorch.

gate        whether an adapter takes part in this start, and the line that says why not
identity    an engine's settings, variables and weights, as config
host_state  what a forward pass changes in Python's objects
patching    puts a function around one of an engine's
caches      carries compile caches in the archive
opened      the caches' folders in which a start opens files
answers     fixed token sequences, and hands in what an engine computes from them
timing      readiness, and the whole process's time to its first token
"""
