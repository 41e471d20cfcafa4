"""Imports PyTorch once, which is most of a small program's time, and then forks a start for each request."""

import gc
import importlib
import json
import os
import runpy
import sys

import torch  # noqa: F401

from medusa_cuda import api

for name in sys.argv[1:]:
    importlib.import_module(name)
gc.freeze()

for line in iter(sys.stdin.readline, ""):
    request = json.loads(line)
    child = os.fork()
    if child == 0:
        for number, path in enumerate(request["outputs"], start=1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
        os.environ.update(request["variables"])
        sys.argv = request["arguments"]
        runpy.run_path(sys.argv[0], run_name="__main__")
        api.ready()  # writes the report
        sys.stdout.flush()
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
