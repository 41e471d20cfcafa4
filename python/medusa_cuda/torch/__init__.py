"""Medusa for PyTorch. docs/integrate/pytorch.md is the guide.

    import medusa_cuda.torch as medusa

    medusa.track(model)
    blocks = medusa.value("kv-blocks", profile_memory)
    graph = medusa.graph("decode/8", lambda: model(static_input), warmup=2)
    graph.replay()

Without `medusa capture` or `medusa run`, the same code runs and captures as usual.
"""

from medusa_cuda.api import MedusaError
from medusa_cuda.torch._answers import answer, begin_answers, ready
from medusa_cuda.torch._config import configure
from medusa_cuda.torch._graphs import RestoredGraph
from medusa_cuda.torch._listed import compare_listed_only
from medusa_cuda.torch._may_differ import may_differ
from medusa_cuda.torch._ranks import follow_default_group as _follow_default_group
from medusa_cuda.torch._ranks import set_ranks
from medusa_cuda.torch._scratch import scratch
from medusa_cuda.torch._stages import Graph, graph, stage, value
from medusa_cuda.torch._steady import steady
from medusa_cuda.torch._tracking import track

__all__ = [
    "Graph",
    "MedusaError",
    "RestoredGraph",
    "answer",
    "begin_answers",
    "compare_listed_only",
    "configure",
    "graph",
    "may_differ",
    "ready",
    "scratch",
    "set_ranks",
    "stage",
    "steady",
    "track",
    "value",
]

_follow_default_group()
