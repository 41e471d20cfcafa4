"""The host values that shape stages, and so must be the same at a restore."""

import argparse
import dataclasses
import enum
import functools
import json
import os
import re
import sys
import types
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from medusa_cuda import _wording, api
from medusa_cuda.torch import _listed, _sources, _support, _values

# Of what this package saves with a stage. An archive with another number is a miss, not an error.
_FORMAT = "3"
_SMALL_VALUE = re.compile(r'"?(true|false|null|none|-?\d{1,4})"?', re.IGNORECASE)
_RANDOM_RUN = re.compile(r"(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{12,}", re.IGNORECASE)  # in a setting's name
_SECRET_NAME = re.compile(r"key|secret|token\b|pass|pin\b|seed|salt|credential", re.IGNORECASE)

_declared: dict[str, tuple[str, bool]] = {}
_wanted: dict[str, str] = {}
_given: set[str] = set()  # to `configure` since the last stage
_is_configured = False
archived_digests: dict[str, str] = {}  # the library is given these for the settings that may differ


def _as_json(thing: object) -> object:
    if isinstance(thing, os.PathLike):
        return os.fspath(thing)
    if isinstance(thing, (torch.dtype, enum.Enum)):
        return str(thing)
    if isinstance(thing, torch.device):
        return thing.type  # the GPU's number may differ
    if isinstance(thing, (set, frozenset)):
        return sorted(map(_text, thing))
    if isinstance(thing, range):
        return list(thing)
    if isinstance(thing, (argparse.Namespace, types.SimpleNamespace)):
        return vars(thing)
    # transformers' configs, and NumPy's numbers
    if (convert := getattr(thing, "to_dict", None) or getattr(thing, "tolist", None)) is not None:
        return convert()
    if dataclasses.is_dataclass(thing) and not isinstance(thing, type):
        return {field.name: getattr(thing, field.name) for field in dataclasses.fields(thing)}
    if isinstance(thing, Mapping):
        return dict(thing)
    raise TypeError(f"a {type(thing).__name__} cannot be config, since it has no form as JSON")


def _text(thing: object) -> str:
    return json.dumps(thing, sort_keys=True, default=_as_json)


def configure(*values: object, **settings: object) -> None:
    """Declares what shapes the later stages, in place of the program's arguments.

    Give settings by name, or as mappings, dataclasses or argparse's namespace. Calls add up.
    """
    global _is_configured
    entries: list[tuple[str, object]] = []
    for one in values:
        is_table = isinstance(one, (Mapping, argparse.Namespace)) or dataclasses.is_dataclass(one)
        table = _as_json(one) if is_table else None
        entries += (
            [(str(key), item) for key, item in table.items()] if isinstance(table, dict) else [("value", one)]
        )
    texts = []
    for key, item in (*entries, *settings.items()):
        try:
            texts.append((_wording.SETTING + key, _text(item)))
        except (TypeError, ValueError) as error:
            raise TypeError(f"setting {key!r}: {error}") from None
    for key, text in texts:
        # Two models' settings have the same names.
        _wanted[key] = f"{_wanted[key]} and {text}" if key in _given else text
        _given.add(key)
    _is_configured = True


def cover(things: Iterable[Any]) -> None:
    """Adds the source of these classes and callables, and their packages' versions."""
    for thing in things:
        code = thing
        while isinstance(code, functools.partial):
            code = code.func
        name = getattr(code, "__module__", None)
        package = name.partition(".")[0] if isinstance(name, str) else "__main__"
        # PyTorch's own is covered by its version.
        if package in ("torch", "__main__", "__mp_main__") or f"source of {name}" in _wanted:
            continue
        if package == "medusa_cuda":  # `_FORMAT` covers the plugins, so that a new Medusa keeps old archives
            if _listed.is_chosen and name in _listed.plugin_sources:
                _wanted[f"source of {name}"] = _listed.plugin_sources[name]
        elif name in sys.modules:
            _wanted[f"source of {name}"] = _sources.module_digest(name) or "no file"
            if isinstance(version := getattr(sys.modules.get(package), "__version__", None), str):
                _wanted[f"version of {package}"] = version
        elif isinstance(code, types.FunctionType):
            _wanted[f"source of {code.__qualname__}"] = (
                _sources.file_digest(code.__code__.co_filename) or "no file"
            )
        else:
            kind = code if isinstance(code, type) else type(code)
            _wanted[f"source of {kind.__qualname__}"] = _sources.class_digest(kind) or "no file"


def uncovered() -> str | None:
    """Why no stage can be saved."""
    if _is_configured or _sources.script_digest() is not None:
        return None
    return "the script is in no file, so a restore could not tell if it has changed. Call medusa.configure"


def _is_plain(key: str, value: str) -> bool:
    """Returns whether a setting is a switch or a small number, which a miss can show."""
    return bool(_SMALL_VALUE.fullmatch(value)) and not _SECRET_NAME.search(key)


def _hidden_run(run: re.Match[str]) -> str:
    return f"<{_values.digest(run[0])[:8]}>"


def shown(name: str) -> str:
    """Returns a setting's name without any part that could be a secret."""
    return _RANDOM_RUN.sub(_hidden_run, name)


def digest_of(setting: object) -> str:
    return _values.digest(_text(setting))


def declare(*, hides_values: bool) -> None:
    """Tells the library, before a stage. Settings and arguments may be secrets, so it can give digests."""
    _wanted["medusa_cuda format"] = _FORMAT
    release = f"{torch.__version__} ({torch.version.git_version}) for CUDA {torch.version.cuda}"
    _wanted["PyTorch"] = _support.obstacle() or release  # so nothing restores where nothing can be checked
    _wanted["source of the script"] = _sources.script_digest() or "no file"
    _wanted["arguments"] = "replaced by medusa.configure" if _is_configured else _text(sys.argv[1:])
    _given.clear()
    _wording.install()
    for key, value in _wanted.items():
        is_given = key.startswith(_wording.SETTING) or (key == "arguments" and not _is_configured)
        if _declared.get(key) != (value, hides_values):
            is_hidden = hides_values and is_given and not _is_plain(key, value)
            text = f"digest {archived_digests.get(key) or _values.digest(value)}" if is_hidden else value
            api.set_config(shown(key) if hides_values and is_given else key, text)
            _declared[key] = value, hides_values


_SWITCHES: dict[str, Callable[[], object]] = {
    "Python's bytecode": lambda: sys.implementation.cache_tag,  # a stage's result may hold some
    "grad mode": torch.is_grad_enabled,
    "inference mode": torch.is_inference_mode_enabled,
    "autocast": lambda: torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    "default dtype": torch.get_default_dtype,
    "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    "float32 matmul precision": torch.get_float32_matmul_precision,
    "matmul.fp32_precision": lambda: torch.backends.cuda.matmul.fp32_precision,
    "matmul fp16 reduction": lambda: torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
    "matmul bf16 reduction": lambda: torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
    "matmul fp16 accumulation": lambda: torch.backends.cuda.matmul.allow_fp16_accumulation,
    "matmul fp16 split": lambda: torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction_split_k,
    "matmul bf16 split": lambda: torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction_split_k,
    "cuBLAS's workspace size": lambda: torch._C._cuda_getCublasWorkspaceSize(),
    "cuBLASLt's workspace size": lambda: torch._C._cuda_getCublasLtWorkspaceSize(),
    "math attention's reduction": lambda: torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed(),
    "BLAS library": lambda: torch._C._get_blas_preferred_backend(),
    "flash attention": torch.backends.cuda.flash_sdp_enabled,
    "memory-efficient attention": torch.backends.cuda.mem_efficient_sdp_enabled,
    "cuDNN attention": lambda: torch.backends.cuda.cudnn_sdp_enabled(),
    "math attention": torch.backends.cuda.math_sdp_enabled,
    "attention order": lambda: torch._C._get_sdp_priority_order(),
    "cudnn.enabled": lambda: torch.backends.cudnn.enabled,
    "cudnn.benchmark": lambda: torch.backends.cudnn.benchmark,
    "cudnn.deterministic": lambda: torch.backends.cudnn.deterministic,
    "cudnn.allow_tf32": lambda: torch.backends.cudnn.allow_tf32,
    "cudnn.conv.fp32_precision": lambda: torch.backends.cudnn.conv.fp32_precision,
}
_VARIABLES = (
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "TORCH_CUBLAS_WORKSPACE_CACHE",
    "DISABLE_ADDMM_CUDA_LT",
    "NVIDIA_TF32_OVERRIDE",
    "PYTORCH_TUNABLEOP_ENABLED",
    "TORCHDYNAMO_DISABLE",
    "TORCH_COMPILE_DISABLE",
)


def switches() -> dict[str, str]:
    """PyTorch's own settings that choose kernels. A program may change them from one stage to the next."""
    found = {name: os.environ.get(name, "unset") for name in _VARIABLES}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, read in _SWITCHES.items():
            try:
                found[name] = str(read())
            except (
                AttributeError,
                RuntimeError,
                TypeError,
            ):  # this release lacks it, or has a newer one in use
                found[name] = "unknown"
    return found
