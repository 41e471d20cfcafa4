"""What the adapters for stock engines share. Only host_state imports PyTorch.

gate        whether an adapter takes part in this start, and the line that says why not
identity    an engine's settings, variables and weights, as config
host_state  what a forward pass changes in Python's objects
patching    puts a function around one of an engine's
caches      carries compile caches in the archive
timing      readiness, and the whole process's time to its first token
"""
