"""An adapter's own answers, which `medusa capture` compares between a normal start and a restored one.

def batches():                                   # it runs only in a start that is compared
    for number, size in enumerate(sizes):
        prompt = answers.tokens(number, size, vocabulary)
        yield answers.Answer(f"prefill/{size}", log_probabilities(prompt))

answers.give("engine", batches(), gather)
"""

import contextlib
import hashlib
import itertools
import math
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from medusa_cuda import api

T = TypeVar("T")

# Takes this rank's value, such as its reason for a failure or None, and returns those of every rank.
Gather = Callable[[Any], Sequence[Any]]


class _PeerError(Exception):
    """Another rank's batch has failed, and every rank knows it."""


class Answer(NamedTuple):
    """Yield it straight after its batch: the graphs launched since the previous answer count as its own."""

    key: str
    numbers: Sequence[float]  # none on a rank that only takes part, such as an early one of a pipeline
    is_eager: bool = False  # whether its batch ran without graphs


def tokens(number: int, length: int, vocabulary: int) -> list[int]:
    """Returns the token sequence of that number, which is the same in every start and on every rank.

    Any `vocabulary` consecutive numbers give different first tokens, so a prefix cache cannot answer one
    sequence from another. Those tokens lie far apart, since reserved neighbours can share an embedding.
    """
    stride = next(one for one in itertools.count(vocabulary * 3 // 8) if math.gcd(one, vocabulary) == 1)
    noise = hashlib.shake_128(str(number).encode()).digest(4 * length)
    sequence = [int.from_bytes(noise[at : at + 4], "little") for at in range(4, len(noise), 4)]
    return [one % vocabulary for one in (number * stride, *sequence)][:length]


def _failure_among(values: Sequence[object]) -> str | None:
    return next((one for one in values if isinstance(one, str)), None)


def share(own: T, gather: Gather) -> list[T]:
    """Returns the value of every rank. A generator of answers must use this in place of `gather`.

    A rank whose batch has failed never gets here, and `give` sends its failure in place of a value.
    """
    values = gather((own,))
    if (failure := _failure_among(values)) is not None:
        raise _PeerError(failure)
    return [value for (value,) in values]


def give(
    engine: str,
    answers: Generator[Answer, None, None],
    gather: Gather = lambda failure: [failure],
    *,
    is_speaker: bool = True,
) -> bool:
    """Runs `answers` and hands each in, if capture compares this start.

    Returns true if every batch ran, and some rank's answers held a finite number.

    Every rank calls it outside stages, once scratch is marked, and before the caches are saved. If a batch
    fails on any rank, no rank hands in that answer or a later one, the speaker logs one line, and the start
    goes on.
    """
    import medusa_cuda.torch as medusa

    if not medusa.begin_answers():
        return False
    given, has_number = 0, False
    while True:
        try:
            answer, failure = next(answers, None), None
        except _PeerError as error:
            failure = str(error)
            break
        except Exception as error:  # the engine's code can raise anything
            answer, failure = None, repr(error)
        failure = _failure_among(gather(failure))
        if failure is not None or answer is None:
            break
        has_number = has_number or any(map(math.isfinite, answer.numbers))
        if answer.numbers:
            medusa.answer(answer.key, answer.numbers, eager=answer.is_eager)
            given += 1
    with contextlib.suppress(Exception):  # the line below gives the first failure
        answers.close()
    if failure is not None and is_speaker:
        which = f"only its first {given}" if given else "none of its"
        api.log(f"{engine} could not run a batch, so capture compares {which} answers: {failure}")
    return failure is None and any(gather("yes" if has_number else None))
