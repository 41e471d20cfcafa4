"""What the plugins for stock engines share. A new plugin supplies its engine's seams, and uses these.

plugin        the skeleton: loading in each process, and one rank's start from its gate to `ready`
gate          whether a plugin takes part in this start, and the line that says why not
admission     lets a capture's answers prove what has never been run with Medusa
causes        names the flag, variable or package behind a miss
packages      which installed packages have changed since a capture
metrics       shows how the start went on the engine's Prometheus endpoint
identity      an engine's settings, variables and weights, as config
random_names  finds the settings that are new in every start
host_state    what a forward pass changes in Python's objects
module_state  the global variables among those
stores        a stage that restores such changes
lockstep      keeps ranks in step whose stages differ by design
pointer_table the custom all-reduce's table of pointers, which each stage fills for itself
patching      finds a seam, and puts a function around it
caches        carries compile caches in the archive
carried       the files of those caches, and how one is put in place
inductor      lets Inductor find its tuning in a cache that has moved
flashinfer    lets a start use the libraries that FlashInfer compiled at capture
opened        the caches' folders in which a start opens files
standbys      starts the engine's child processes early, to import while their parent does
answers       fixed token sequences, and hands in what an engine computes from them
quiet         mutes an engine that `medusa capture` is stopping
timing        readiness, and the whole process's time to its first token
last_release  the rules under which archives of release 502fec1 restore

Only host_state, module_state, stores, lockstep, pointer_table and random_names import PyTorch.
"""
