"""The packages around a run: their versions, the optional ones, and their telemetry."""

import importlib.util
import os

from kilnline.core.code import INSTALLED
from kilnline.core.errors import Wording

# Libraries read these once, when they are imported.
_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
}
# As in pyproject.toml. Advice names the packages themselves, which works in any folder.
EXTRAS = {
    "hf": ("accelerate",),
    "geo": ("rasterio",),
    "lora": ("peft",),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    "gguf": ("gguf",),
    "cluster": ("distributed",),
}


def switch_off_telemetry() -> None:
    """Opt out for all libraries, unless the user has chosen. Entry points call this first."""
    for name, value in _NO_TELEMETRY.items():
        os.environ.setdefault(name, value)


def install_advice(extra: str) -> Wording:
    return f"Run: pip install {' '.join(EXTRAS[extra])}"


def has_extra(extra: str) -> bool:
    return all(map(importlib.util.find_spec, EXTRAS[extra]))


def own_version() -> str:
    """Return kilnline's version. It is in no module, or a new number would rerun every stage."""
    import tomllib
    from importlib import metadata

    checkout = INSTALLED / "pyproject.toml"
    if checkout.is_file():
        project = tomllib.loads(checkout.read_text("utf-8")).get("project", {})
        if project.get("name") == "kilnline":
            return project["version"]
    try:
        return metadata.version("kilnline")
    except metadata.PackageNotFoundError:  # only the code was copied to this machine
        return "unknown"


def versions() -> dict[str, str]:
    """Return what results record of the software that made them."""
    from importlib import metadata

    libraries = {name: metadata.version(name) for name in ("torch", "transformers")}
    return {"kilnline": own_version(), **libraries}


def describe_versions(recorded: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in recorded.items())
