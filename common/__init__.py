"""What the apps must agree on exactly. Imports no training framework."""

import os
import sys
import warnings

__version__ = "0.4.0"


def _switch_on(variable: str) -> bool:
    """Set a variable to 1 unless the user has given it a value, and return whether it was set."""
    if os.environ.get(variable):
        return False
    os.environ[variable] = "1"
    return True


def _disable_telemetry() -> None:
    """Stop OpenVINO, onnxruntime and Hugging Face's client from reporting to their makers.

    Each reads its variable once, when it is imported, so every app imports this package first. If a
    program has imported one of them before this package, the variable comes too late, and the
    telemetry is switched off in the library itself.
    """
    _switch_on("OPENVINO_TELEMETRY_OPTOUT")  # this one is also read before each event
    onnxruntime = sys.modules.get("onnxruntime")
    if _switch_on("ORT_DISABLE_TELEMETRY") and onnxruntime:
        onnxruntime.disable_telemetry_events()
        warnings.warn(
            "onnxruntime was imported before Reprise, so it may already be reporting its start to "
            "Microsoft. Import Reprise first, or set ORT_DISABLE_TELEMETRY=1.",
            stacklevel=1,
        )
    hub_constants = sys.modules.get("huggingface_hub.constants")
    if _switch_on("HF_HUB_DISABLE_TELEMETRY") and hub_constants:
        vars(hub_constants)["HF_HUB_DISABLE_TELEMETRY"] = True


_disable_telemetry()
