"""Make the wheel ask for Triton, except where that would overwrite the one ROCm's torch brought.

A CPU build of torch brings no Triton, so somebody has to ask for it. ROCm's brings the `triton`
module in a distribution of another name, and pip would unpack PyPI's Triton over it.
"""

import site
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class TritonRequirement(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # pip's build isolation takes these folders off sys.path, but site still names them.
        folders = [*site.getsitepackages(), site.getusersitepackages()]
        has_module = any(Path(folder, "triton").is_dir() for folder in folders)
        if not has_module or any(distributions(name="triton", path=folders)):
            build_data["dependencies"].append("triton")
