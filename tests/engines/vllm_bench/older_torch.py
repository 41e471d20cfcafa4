"""Lets a vLLM that was released for PyTorch 2.14 run over 2.10 or 2.11.

2.10 is the newest whose kernels come with PTX, and the GPU bundle uses the machine's own. Python imports this
as it starts. It only adds what the release lacks; vLLM is left as it is.
"""

import ctypes
import importlib.abc
import importlib.machinery
import inspect
import operator
import sys
import types


def _add_to_torch(torch):
    vars(torch.accelerator).setdefault("empty_host_cache", torch._C._host_emptyCache)
    if torch.__version__ >= "2.11":
        return
    ctypes.CDLL(f"{sys.prefix}/lib/libolder_torch.so", ctypes.RTLD_GLOBAL)
    # The base of the class that vLLM leaves unused when VLLM_USE_LAYERNAME is 0.
    sys.modules["torch._opaque_base"] = types.ModuleType("torch._opaque_base")
    sys.modules["torch._opaque_base"].OpaqueBase = object


def _add_hoist(module):
    register = module.register_opaque_type
    if "hoist" in inspect.signature(register).parameters:
        return

    def register_unless_hoisted(kind, *, typ, hoist=False):
        if not hoist:
            register(kind, typ=typ)

    module.register_opaque_type = register_unless_hoisted


def _add_tuple_return(module):
    split = module.split_module
    if "tuple_return" in inspect.signature(split).parameters:
        return

    def split_module(*arguments, tuple_return=False, **options):
        whole = split(*arguments, **options)
        for call in [node for node in whole.graph.nodes if tuple_return and node.op == "call_module"]:
            piece = whole.get_submodule(call.target)
            output = piece.graph.output_node()
            if isinstance(output.args[0], tuple):
                continue
            output.args = ((output.args[0],),)
            piece.recompile()
            with whole.graph.inserting_after(call):
                first = whole.graph.call_function(operator.getitem, (call, 0))
            call.replace_all_uses_with(first, lambda user, first=first: user is not first)
        whole.recompile()
        return whole

    module.split_module = split_module


_AFTER_IMPORT = {
    "torch": _add_to_torch,
    "torch._library.opaque_object": _add_hoist,
    "torch.fx.passes.split_module": _add_tuple_return,
}


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in _AFTER_IMPORT:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_add(module):
            execute(module)
            _AFTER_IMPORT[name](module)

        spec.loader.exec_module = execute_and_add
        return spec


sys.meta_path.insert(0, _Finder())
