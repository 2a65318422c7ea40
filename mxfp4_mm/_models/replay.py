"""Running a model on several inputs one block at a time, without knowing how it joins its blocks.

A first, ordinary run records each block's arguments. Where one is a result of the block before, as
hidden states are, only that fact is kept. So the record of a stack of blocks is about as large as
one block's input, and any other wiring costs memory, but is still replayed rightly.
"""

import contextlib
import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakTensorKeyDictionary

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class _Result:
    """Stands for one of the previous call's results."""

    def __init__(self, index: int) -> None:
        self.index = index


class _Call(NamedTuple):
    block: nn.Module
    arguments: Any  # positional ones and keywords


class Replay:
    """One input's way through the model."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []
        self.last_use: dict[nn.Module, int] = {}  # by layer, the last call that reaches it
        self._done = 0
        self._results: list[Any] = []

    def run_through(self, index: int) -> None:
        """Repeat the calls that have not been repeated yet, up to this one."""
        while self._done <= index:
            block, arguments = self.calls[self._done]
            args, kwargs = tree_map(self._filled, arguments)
            self._results = tree_leaves(block(*args, **kwargs))
            self.calls[self._done] = _Call(block, None)
            self._done += 1

    def _filled(self, leaf: Any) -> Any:
        if isinstance(leaf, _Result):
            return self._results[leaf.index]
        return leaf.clone() if isinstance(leaf, Tensor) else leaf  # a block may write to its input


def record(model: nn.Module, layers: Collection[nn.Module], run: Callable[[], object]) -> Replay:
    """Record what `run` does. A layer that is called from outside any block is a block itself."""
    replay, depth = Replay(), 0
    known = WeakTensorKeyDictionary()  # by tensor: its version, and what stands for it
    results = WeakTensorKeyDictionary()
    caches: dict[int, tuple[Any, Any]] = {}

    def kept(tensor: Tensor) -> Any:
        for table in (results, known):
            if tensor in table and table[tensor][0] == _version(tensor):
                return table[tensor][1]
        known[tensor] = _version(tensor), tensor.clone()
        return known[tensor][1]

    def kept_leaf(leaf: Any) -> Any:
        if hasattr(leaf, "get_seq_length"):  # a cache of keys and values: the replay fills its own
            if id(leaf) not in caches:
                caches[id(leaf)] = leaf, copy.deepcopy(leaf)
            return caches[id(leaf)][1]
        return kept(leaf) if isinstance(leaf, Tensor) else leaf

    def enter(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal depth
        if not depth:
            replay.calls.append(_Call(module, tree_map(kept_leaf, (args, kwargs))))
        if module in layers:
            replay.last_use[module] = len(replay.calls) - 1
        depth += 1

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        nonlocal depth
        depth -= 1
        if not depth:
            results.clear()
            for index, leaf in enumerate(tree_leaves(output)):
                if isinstance(leaf, Tensor):
                    results[leaf] = _version(leaf), _Result(index)

    with contextlib.ExitStack() as hooks:
        for module in {*_blocks(model, layers), *layers}:
            hook = module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
            hooks.enter_context(hook)
            hooks.enter_context(module.register_forward_hook(leave))
        run()
    return replay


def _blocks(parent: nn.Module, layers: Collection[nn.Module]) -> Iterator[nn.Module]:
    """The outermost modules that hold no stack of like modules themselves."""
    for child in parent.children():
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if is_list or _has_stack(child, layers):
            yield from _blocks(child, layers)
        elif isinstance(parent, _CONTAINERS) or _holds(child, layers):
            yield child


def _has_stack(module: nn.Module, layers: Collection[nn.Module]) -> bool:
    for name, part in module.named_modules():
        if isinstance(part, _CONTAINERS) and "expert" not in name:
            kinds = Counter(
                type(x) for x in part.children() if x not in layers and _holds(x, layers)
            )
            if max(kinds.values(), default=0) > 1:
                return True
    return False


def _holds(module: nn.Module, layers: Collection[nn.Module]) -> bool:
    return any(part in layers for part in module.modules())


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
