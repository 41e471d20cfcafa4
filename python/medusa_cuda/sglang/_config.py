"""SGLang's settings, variables, libraries and weights, as config."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from medusa_cuda.engines import causes, identity, plugin
from medusa_cuda.engines.causes import Kind, Origin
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
_DRAFT_LOCATION = ("speculative_draft_model_path", "speculative_draft_model_revision")


def _origin_of(setting: str) -> Origin | None:
    group, _, rest = setting.partition(".")
    if setting.startswith("version of "):
        return Origin(Kind.PACKAGE, f"the {setting}")
    if group == "model" or (group.startswith("draft ") and "quant_config" not in group):
        return Origin(Kind.MODEL, f"{rest} in the {'model' if group == 'model' else 'draft'}'s config.json")
    if group != "sglang":
        return None
    field, _, part = rest.partition(".")
    flag = causes.flag(field)
    return Origin(Kind.PART_OF_FLAG, f"{flag.name}.{part}", field != "cuda_graph_config") if part else flag


ENGINE = plugin.Engine(
    name="SGLang",
    package="sglang",
    tested_versions=("1.0.1",),
    variables=("SGLANG_*", "SGL_*", "FLASHINFER_*", "TRITON_*"),
    irrelevant_variables=(
        *_features.IRRELEVANT_VARIABLES,
        *("FLASHINFER_WORKSPACE_BASE", "TRITON_HOME", "TRITON_*_PATH"),
    ),
    origin_of=_origin_of,
    compiler_packages=("sglang.srt.compilation",),
    settings_packages=(
        *("sglang.srt.server_args", "sglang.srt.arg_groups", "sglang.srt.environ", "sglang.srt.configs"),
        *("sglang.srt.runtime_context", "sglang.srt.distributed"),
        *("sglang.srt.layers.quantization.base_config", "transformers.configuration_utils"),
    ),
)


def weight_files(runner: Any) -> Iterator[Path]:
    """Raises FileNotFoundError if there are none."""
    settings = runner.server_args.resolved_dict()
    path = runner.model_config.model_path
    if not os.path.exists(path):  # the name of a model on the Hub, which SGLang has downloaded by now
        from huggingface_hub import try_to_load_from_cache

        for cache in (settings["download_dir"], None):
            found = try_to_load_from_cache(path, "config.json", cache, runner.model_config.revision)
            if isinstance(found, str) and identity.weight_files(Path(found).parent):
                path = Path(found).parent
                break
    if not (files := identity.weight_files(path)):
        raise FileNotFoundError(f"{path} has no files of weights")
    yield from files


def _communicators() -> list[str]:
    """They follow the node's links, and each kind, multicast too, adds in an order of its own."""
    return sorted(
        f"{type(one).__name__} with multicast" if getattr(one, "has_multicast", False) else type(one).__name__
        for one in _features.communicators()
    )


def _of_draft(name: str, runner: Any) -> dict[str, str]:
    quantization = identity.public_fields(getattr(runner.model, "quant_config", None))
    config = identity.settings(name, runner.model_config.hf_config, ["*._name_or_path"])
    return config | identity.settings(f"{name}'s quant_config", quantization)


def of(runner: Any, drafts: Sequence[Any]) -> plugin.Settings:
    settings = runner.server_args.resolved_dict()
    # A draft may be in any folder, as the model may. Its config and its weights are compared.
    settings = settings | {name: "given" for name in _DRAFT_LOCATION if settings.get(name)}
    config = {
        f"version of {name}": one or "not installed" for name, one in identity.versions(_PACKAGES).items()
    }
    config |= identity.settings(
        "sglang", settings, [f"sglang.{one}" for one in _features.IRRELEVANT_SETTINGS]
    )
    config |= identity.settings("model", runner.model_config.hf_config, ["*._name_or_path"])
    for number, draft in enumerate(drafts):
        config |= _of_draft(f"draft {number}", draft)
    config["communicators"] = ", ".join(_communicators())
    config |= identity.variables(ENGINE.variables, ENGINE.irrelevant_variables)
    quantization = identity.public_fields(getattr(runner.model, "quant_config", None))
    secrets = identity.secrets(identity.settings("sglang", settings))
    return plugin.Settings(config | identity.settings("quant_config", quantization), config, secrets)
