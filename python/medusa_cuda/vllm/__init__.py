"""The plugin for stock vLLM. docs/internals/vllm.md describes it."""

from medusa_cuda.engines import plugin
from medusa_cuda.vllm import _config, _support

TESTED_VERSIONS = _config.ENGINE.tested_versions


def register() -> None:
    """vLLM calls this in its front end, its engine core and each worker."""
    if plugin.is_wanted(uses_default_registry=True) and plugin.fits(_config.ENGINE, _support.FRONT_SEAMS):
        from medusa_cuda.vllm import _first_token, _worker

        _first_token.install()
        _worker.install()
