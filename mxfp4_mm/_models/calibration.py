"""Choosing a model's MXFP4 weights from what its layers see on sample inputs."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from tqdm import tqdm

from mxfp4_mm._formats import Activations
from mxfp4_mm._models import optional, packing, replay
from mxfp4_mm._models.statistics import Statistics, statistics_for

Batch = Tensor | Mapping[str, Any]


def calibrate(
    model: nn.Module,
    names: Sequence[str],
    calibration: Iterable[Batch] | Batch,
    activations: Activations,
    exact: bool,
    verbose: bool,
) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """Return a packed module for each name, on the CPU, and the reasons for plain rounding.

    The model is not changed. Each layer is fitted to the inputs that it has in the plain model.
    """
    batches = _batches(model, calibration)
    name_of = {model.get_submodule(name): name for name in names}
    for layer, name in name_of.items():
        if not all(x.isfinite() for weight in packing.weights(layer) for x in weight.aminmax()):
            raise ValueError(f"the weight of {name} holds NaN or Inf, and must be finite")
    progress = functools.partial(tqdm, leave=False, disable=not verbose)
    packed: dict[str, nn.Module] = {}
    notes: dict[str, str] = {}
    with _evaluating(model):
        replays = [
            _record(model, name_of, index, batch)
            for index, batch in enumerate(progress(batches, "Recording", unit="batch"))
        ]
        if name_of and not any(each.last_use for each in replays):
            raise ValueError("calibration reaches none of the layers that are to be converted")
        pending = {layer: statistics_for(layer, activations) for layer in name_of}
        for group in progress(_by_block(replays, name_of), "Calibrating", unit="block"):
            for each, batch in zip(replays, batches, strict=True):
                with _observing(pending, _real_tokens(model, batch)):
                    each.run_through(max(each.last_use.get(layer, -1) for layer in group))
            for layer in group:
                new, own_notes = pending.pop(layer).packed(exact)
                packed[name_of[layer]] = packing.moved(new, torch.device("cpu"))
                notes |= {name_of[layer] + part: note for part, note in own_notes.items()}
    return packed, notes


def _batches(model: nn.Module, calibration: Any) -> list[Batch]:
    """The inputs, checked."""
    if isinstance(calibration, Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        calibration = [calibration]
    batches: list[Batch] = []
    for index, batch in enumerate(calibration):
        values = list(batch.values()) if isinstance(batch, Mapping) else batch
        tensors = [x for x in tree_leaves(values) if isinstance(x, Tensor)]
        if not tensors or not isinstance(batch, Tensor | Mapping):
            raise TypeError(
                f"calibration's batch {index} is a {type(batch).__name__}; it must be a tensor or "
                'a mapping of keywords to tensors, as from a tokenizer with return_tensors="pt"'
            )
        mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
        if not tensors[0].numel() or (
            isinstance(mask, Tensor) and mask.ndim == 2 and not mask.any()
        ):
            raise ValueError(f"calibration's batch {index} is empty")
        if not all(x.isfinite().all() for x in tensors if x is not mask):
            raise ValueError(f"calibration's batch {index} holds NaN or Inf, and must be finite")
        if isinstance(batch, Tensor) and batch.ndim == 1 and optional.is_transformers_model(model):
            batch = batch[None]
        batches.append(batch if isinstance(batch, Tensor) else dict(batch))
    if not batches:
        raise ValueError("calibration is empty; give some of the model's inputs, or None")
    return batches


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """No dropout, no gradients, and no cache of keys and values, which would take memory."""
    with contextlib.ExitStack() as undo, torch.inference_mode(False), torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
            config = (
                getattr(module, "config", None) if optional.is_transformers_model(module) else None
            )
            if getattr(config, "use_cache", False):
                undo.callback(setattr, config, "use_cache", True)
                config.use_cache = False  # type: ignore[union-attr]
        model.eval()
        yield


def _record(
    model: nn.Module, name_of: dict[nn.Module, str], index: int, batch: Batch
) -> replay.Replay:
    def require_finite(layer: nn.Module, args: Any, kwargs: Any) -> None:
        if not [*args, *kwargs.values()][0].isfinite().all():
            raise ValueError(
                f"on calibration's batch {index}, the input of {name_of[layer]} holds NaN or Inf, "
                "and must be finite"
            )

    def run() -> object:
        device = next(model.parameters()).device
        moved = tree_map_only(Tensor, lambda x: x.to(device, copy=True), batch)
        if isinstance(moved, Tensor):
            return model(moved)
        return model(**(moved | {"use_cache": False} if "use_cache" in moved else moved))

    with contextlib.ExitStack() as hooks:
        for layer in name_of:
            hooks.enter_context(layer.register_forward_pre_hook(require_finite, with_kwargs=True))
        return replay.record(model, name_of, run)


def _by_block(replays: list[replay.Replay], layers: Iterable[nn.Module]) -> list[list[nn.Module]]:
    """The layers of each block, in the order in which the model runs them."""
    block_of: dict[nn.Module, nn.Module] = {}
    for each in sorted(replays, key=lambda each: -len(each.calls)):
        for layer, index in sorted(each.last_use.items(), key=lambda item: item[1]):
            block_of.setdefault(layer, each.calls[index].block)
    groups = defaultdict(list)
    for layer in {**block_of, **dict.fromkeys(layers)}:
        groups[block_of.get(layer)].append(layer)
    return list(groups.values())


def _real_tokens(model: nn.Module, batch: Batch) -> Tensor | None:
    """Which positions are no padding. A decoder's own positions are not those of the mask."""
    mask = None if isinstance(batch, Tensor) else batch.get("attention_mask")
    has_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    is_usable = isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all() and not has_decoder
    return mask.flatten().bool() if is_usable else None  # type: ignore[union-attr]


@contextlib.contextmanager
def _observing(pending: dict[nn.Module, Statistics], is_real: Tensor | None) -> Iterator[None]:
    def observe(layer: nn.Module, args: Any, kwargs: Any) -> None:
        rows = [x.reshape(-1, x.shape[-1]) for x in (*args, *kwargs.values())]
        if is_real is not None and len(rows[0]) == len(is_real):
            rows = [x[is_real.to(x.device)] for x in rows]
        pending[layer].add(*rows)

    with contextlib.ExitStack() as hooks:
        for layer in pending:
            hooks.enter_context(layer.register_forward_pre_hook(observe, with_kwargs=True))
        yield
