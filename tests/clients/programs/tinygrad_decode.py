"""Generates tokens with attention over a cache. Each step updates the graph's position and its input."""

import numpy as np
from tinygrad import Tensor, TinyJit, Variable

LENGTH, WIDTH, VOCABULARY = 10, 32, 64
random = np.random.default_rng(1)
table = random.normal(size=(VOCABULARY, WIDTH)).astype(np.float32)
projection = random.normal(size=(WIDTH, VOCABULARY)).astype(np.float32)
embedding, output = Tensor(table).realize(), Tensor(projection).realize()
cache = Tensor.zeros(LENGTH, WIDTH).contiguous().realize()


@TinyJit
def step(token, position):
    query = embedding[token]
    cache[position : position + 1].assign(query).realize()
    seen = cache[: position + 1]
    return (((query @ seen.T / WIDTH).softmax() @ seen) @ output).realize()


def step_on_host(tokens):
    seen = table[tokens]
    weights = np.exp(seen @ seen[-1] / WIDTH)
    return weights / weights.sum() @ seen @ projection


tokens = [5]
for position in range(LENGTH):
    logits = step(Tensor(tokens[-1:]), Variable("position", 0, LENGTH - 1).bind(position)).numpy()[0]
    np.testing.assert_allclose(logits, step_on_host(tokens), atol=1e-4)
    logits[tokens] = -np.inf
    tokens.append(int(logits.argmax()))
    print("result", tokens[-1], logits.tobytes().hex())
