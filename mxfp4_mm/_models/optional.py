"""transformers as an optional extra, which we never import unasked."""

import importlib
import sys

MODELS_MODULE = "transformers.modeling_utils"  # every transformers model is built on it
_OLDEST_MAJOR_VERSION = 5


def require_transformers() -> None:
    """Raise ImportError, saying what to install, unless a recent transformers is there."""
    advice = f"this needs transformers {_OLDEST_MAJOR_VERSION} or later"
    install = "pip install --upgrade transformers"
    try:
        transformers = importlib.import_module("transformers")
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{advice}: {install}", name=error.name) from error
    if not is_recent():
        raise ImportError(f"{advice}, not {transformers.__version__}: {install}")


def is_transformers_model(model: object) -> bool:
    """Whether this is a transformers model, without importing transformers to find out."""
    models = sys.modules.get(MODELS_MODULE)
    return models is not None and isinstance(model, models.PreTrainedModel)


def is_recent() -> bool:
    return int(sys.modules["transformers"].__version__.split(".")[0]) >= _OLDEST_MAJOR_VERSION
