"""Python imports this as it starts, in every process of a run, and it gives the process its GPU.

The program itself gets it at once. Its children may be mere tools, so they wait to import torch.
"""

import contextlib
import importlib
import os
import sys
import traceback
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

_HERE = Path(__file__).parent


def _join() -> None:
    if (root := str(_HERE.parents[3])) not in sys.path:
        sys.path.append(root)
    try:
        from mxfp4_mm.gfx950._command import journal, process

        if run := journal.Journal.inherited():
            process.join(run)
    except BaseException:  # Python would go on, with no GPU
        traceback.print_exc()
        os._exit(2)


class _AfterTorch:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name) if name == "torch" else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_join(module: ModuleType) -> None:
                execute(module)
                _join()

            spec.loader.exec_module = execute_and_join
        return spec


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != str(_HERE)]
    _this = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):
        importlib.import_module(__name__)  # the machine's own, which this one hid
    sys.modules.setdefault(__name__, _this)
    if os.environ.pop("_MXFP4_MM_JOIN_AT_ONCE", None):
        _join()
    else:
        sys.meta_path.insert(0, _AfterTorch())
