"""Graphs in pieces, with Python functions between them, as engines make them. Each case is a stage."""

import collections
import functools
import gc
import json

import torch

import medusa_cuda.torch as medusa

Pair = collections.namedtuple("Pair", "first second")
segments = None
hidden_settings = type("Registry", (), {"factors": [2.0]})  # no path leads into a class


def begin():
    segments.append(torch.cuda.CUDAGraph())
    segments[-1].capture_begin(pool=pool)


def end():
    segments[-1].capture_end()
    segments[-1] = segments[-1].replay


def breaking(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        if segments is None:
            return function(*arguments)
        end()
        segments.append(lambda: function(*arguments))
        return begin()

    return wrapper


class Layer(torch.nn.Module):
    factor = 3.0

    @breaking
    def attend(self, values):
        values.mul_(self.factor)

    @staticmethod
    @breaking
    def shift(values):
        values.add_(1)


@breaking
def scale(values, factors):
    values.mul_(factors[0])


@breaking
def scale_first(values, pair):
    values.mul_(pair.first[0])


def in_pieces(forward):
    def work():
        global segments
        segments = []
        with torch.cuda.stream(stream):
            begin()
            output = inputs + 1
            forward(output)
            doubled = output * 2
            end()
        made, segments = segments, None
        return made, doubled

    return work


def main():
    offset = 1.0

    def with_variable(output):
        end()
        segments.append(lambda: output.add_(offset))
        begin()

    def with_helper(output):
        end()
        segments.append(functools.partial(hidden_settings.helper, output))
        begin()

    hidden_settings.helper = lambda output: output.add_(7)  # it is shared, but it cannot change

    def with_partial(output):
        end()
        segments.append(functools.partial(scale, output, hidden_settings.factors))
        begin()

    cases = {
        "helper": with_helper,
        "method": lambda output: layer.attend(output),
        "static method": lambda output: Layer.shift(output),
        "own list": lambda output: scale(output, [5.0]),
        "variable": with_variable,
        "shared list": lambda output: scale(output, hidden_settings.factors),
        "shared list in a partial": with_partial,
        "shared list in a named tuple": lambda output: scale_first(output, Pair(hidden_settings.factors, 0)),
    }
    results = {
        name: medusa.stage(name, in_pieces(one), pool=pool, replayable=False) for name, one in cases.items()
    }
    # The functions must see these changes, as the originals would.
    offset, layer.factor, hidden_settings.factors[0] = 10.0, 4.0, 7.0
    shown = {}
    for name, (pieces, output) in results.items():
        for piece in pieces:
            piece()
        shown[name] = output.tolist()
    print("result", json.dumps(shown))


gc.freeze()
layer, inputs = Layer(), torch.ones(2, device="cuda")
stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
torch.cuda.synchronize()
main()
