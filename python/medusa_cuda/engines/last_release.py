"""The rules under which the plugins' archives of release 502fec1 restore. They are frozen.

That release compared more settings, saved most of them as they were, and took no fingerprint of the model.
Its stages for SGLang are in `sglang/_graphs.py`, because its archives name that module.
"""

import hashlib
from collections.abc import Mapping

from medusa_cuda import api
from medusa_cuda.engines import caches

# The digests of that release's own files, whose functions were its stages' callables.
_SOURCES = {
    "medusa_cuda.vllm._graphs": "f5a7e350dedd0349d1db9774539db491",
    "medusa_cuda.vllm._memory": "461d2418ca4f64ff02028bd9290c982b",
    "medusa_cuda.sglang._graphs": "690830bc2db7645c2fa426cca246582c",
    "medusa_cuda.sglang._kv_cache": "9ebaee99fcc54825a1975434ecc362f1",
}


def wrote_the_archive() -> bool:
    """Call it once a CUDA context is current. A recording start has an archive only under `medusa verify`."""
    from medusa_cuda.torch import _series

    return not _series.is_in_archive() and api.get_condition(caches.FILES_KEY) is not None


def follow_its_rules() -> None:
    from medusa_cuda.torch import _listed

    _listed.compare_listed_only()
    _listed.plugin_sources.update(_SOURCES)


def _sglang_text(name: str, text: str) -> str:
    is_secret = any(word in name.lower() for word in ("_key", "secret", "password", "watermark_config"))
    is_number = text.isdigit() and name.startswith("model.")  # as in num_key_value_heads
    return hashlib.sha256(text.encode()).hexdigest()[:16] if is_secret and not is_number else text


def config(engine: str, settings: Mapping[str, str]) -> dict[str, str]:
    """Returns the settings as that release saved them."""
    return {name: _sglang_text(name, text) if engine == "SGLang" else text for name, text in settings.items()}
