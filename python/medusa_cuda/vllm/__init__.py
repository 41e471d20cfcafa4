"""The plugin for stock vLLM. docs/vllm.md is the guide."""

from medusa_cuda.engines import gate, timing

TESTED_VERSIONS = ("0.35.0",)


def register() -> None:
    """vLLM calls this in its front end, its engine core and each worker."""
    if not gate.is_wanted():
        return
    timing.note_start()

    import vllm

    from medusa_cuda.vllm import _support

    reason = gate.untested_version(vllm.__version__, TESTED_VERSIONS) or gate.missing_seam(
        _support.FRONT_SEAMS
    )
    if reason is not None:
        gate.decline("vLLM", reason)
        return

    from medusa_cuda.vllm import _first_token, _worker

    _first_token.install()
    _worker.install()
