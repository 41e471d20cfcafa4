"""SGLang's settings, variables, libraries and weights, as config."""

import hashlib
import importlib.metadata
import os
from pathlib import Path
from typing import Any

from medusa_cuda.engines import identity
from medusa_cuda.sglang import _features

# A restore does not load the libraries that only skipped passes use, so it would not see that they changed.
_PACKAGES = (
    "sglang",
    "sglang-kernel",
    "flashinfer-python",
    "nvidia-cutlass-dsl",
    "transformers",
    "triton",
)
_VARIABLES = ("SGLANG_*", "SGL_*", "FLASHINFER_*", "TRITON_*")
_IRRELEVANT_VARIABLES = (
    *_features.IRRELEVANT_VARIABLES,
    *("FLASHINFER_WORKSPACE_BASE", "TRITON_HOME", "TRITON_*_PATH"),
)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _weights(settings: dict[str, Any]) -> str:
    path = settings["model_path"]
    if not os.path.exists(path):  # the name of a model on the Hub, which SGLang has downloaded by now
        from huggingface_hub import try_to_load_from_cache

        for cache in (settings["download_dir"], None):
            found = try_to_load_from_cache(path, "config.json", cache, settings["revision"])
            if isinstance(found, str) and identity.weight_files(Path(found).parent):
                path = Path(found).parent
                break
    if not (files := identity.weight_files(path)):
        raise FileNotFoundError(f"{path} has no files of weights")
    return identity.weights(files)


def _communicators() -> list[str]:
    """They follow the node's links, and each kind, multicast too, adds in an order of its own."""
    return sorted(
        f"{type(one).__name__} with multicast" if getattr(one, "has_multicast", False) else type(one).__name__
        for one in _features.communicators()
    )


def of(runner: Any) -> dict[str, str]:
    """Raises OSError or ValueError if the weights cannot be identified."""
    settings = runner.server_args.resolved_dict()
    config = {"weights": _weights(settings)} | {f"version of {name}": _version(name) for name in _PACKAGES}
    config |= identity.settings(
        "sglang", settings, [f"sglang.{one}" for one in _features.IRRELEVANT_SETTINGS]
    )
    config |= identity.settings("model", runner.model_config.hf_config, ["*._name_or_path"])
    config["communicators"] = ", ".join(_communicators())
    config |= identity.variables(_VARIABLES, _IRRELEVANT_VARIABLES)
    for name, text in config.items():
        if any(word in name.lower() for word in ("_key", "secret", "password", "watermark_config")):
            is_number = text.isdigit() and name.startswith("model.")  # as in num_key_value_heads
            config[name] = text if is_number else hashlib.sha256(text.encode()).hexdigest()[:16]
    return config
