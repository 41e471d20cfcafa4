"""Stands in for an engine: `stand_in_engine.py SECONDS WEIGHTS` computes for a while, and then reads."""

import sys
import time

while time.process_time() < float(sys.argv[1]):
    sum(range(100_000))
buffer = bytearray(16 << 20)
with open(sys.argv[2], "rb", buffering=0) as weights:
    while weights.readinto(buffer):
        pass
print("token", flush=True)
