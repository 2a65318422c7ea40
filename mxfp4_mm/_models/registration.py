"""Telling transformers of our format.

`from_pretrained` can open our checkpoints only if our quantiser is registered, and transformers
looks for no plug-ins. Importing it ourselves would cost every user seconds, so we wait until the
program does.
"""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from mxfp4_mm._models.optional import MODELS_MODULE, is_recent


def register_with_transformers() -> None:
    """Register our quantiser now if transformers' models are imported, or else when they are."""
    if MODELS_MODULE in sys.modules:
        _register()
    else:
        sys.meta_path.insert(0, _Finder())


def _register() -> None:
    try:
        if is_recent():
            importlib.import_module("mxfp4_mm._models.quantizer")
    except Exception as error:  # we may be inside the import of a program that needs none of this
        warnings.warn(
            "mxfp4_mm could not register with this transformers, which therefore cannot save or "
            f"load MXFP4 models: {error!r}",
            stacklevel=1,
        )


class _Finder:
    """Lets the other finders find transformers' models, and registers once they are imported."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != MODELS_MODULE:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _register()
