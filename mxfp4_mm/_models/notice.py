"""Keeping transformers from opening an exported checkpoint as a wrong model.

It would do so with a mere warning. But it refuses a `transformers_weights` that names no
safetensors file, and quotes it. That key is no part of the format, and is not meant for servers.
"""

import json
import os
from pathlib import Path
from typing import Any

_KEY = "transformers_weights"
_REMEDY = f"Open it with mxfp4_mm.load_pretrained, or see to that yourself and pass {_KEY}=None"


def reason(*, has_rotations: bool, stacks_experts: bool) -> str | None:
    """What transformers would get wrong."""
    faults = ["ignore its rotations (transform_config)"] if has_rotations else []
    faults += [] if stacks_experts else ["not load its experts, which are stored one by one"]
    return f"transformers alone would {' and '.join(faults)}" if faults else None


def write(folder: str | os.PathLike[str], reason: str) -> None:
    """transformers leaves this key out of a configuration that it saves."""
    file = Path(folder, "config.json")
    config = json.loads(file.read_text()) | {_KEY: f"None, on purpose: {reason}. {_REMEDY}"}
    file.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def remove(config: Any) -> None:
    if str(getattr(config, _KEY, "")).endswith(_REMEDY):
        delattr(config, _KEY)
