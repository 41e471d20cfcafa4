"""SGLang's JSON library has the interface of orjson, which takes its place here."""

from orjson import *  # noqa: F403
