"""What the adapters for stock engines share. Importing these modules does not import PyTorch.

gate      whether an adapter takes part in this start, and the line that says why not
identity  an engine's settings, variables and weights, as config
caches    carries compile caches in the archive
timing    readiness, and the whole process's time to its first token
"""
