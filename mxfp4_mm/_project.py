"""The project's own submission.py, task.py and reference.py, in a checkout or an installed wheel.

Every leaderboard problem has files of these names, so ours are loaded by path under private
module names: a user's folder can neither shadow them nor be shadowed by them.
"""

import importlib.util
import sys
import threading
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Literal

Name = Literal["submission", "task", "reference"]

_PACKAGE = Path(__file__).resolve().parent
_FOLDER = _PACKAGE / "_problem" if (_PACKAGE / "_problem").is_dir() else _PACKAGE.parent
_loading = threading.Lock()


def path(name: Name) -> Path:
    """Where one of the three files is."""
    return _FOLDER / f"{name}.py"


def load(name: Name) -> ModuleType:
    """One of the three files as a module, executed once a process."""
    private_name = f"_mxfp4_mm_{name}"
    with _loading:
        if private_name in sys.modules:
            return sys.modules[private_name]
        return load_file(path(name), private_name)


def load_file(file: Path, module_name: str) -> ModuleType:
    """Execute a Python file as the module `module_name`. A failure leaves no module behind."""
    loader = SourceFileLoader(module_name, str(file))
    spec = importlib.util.spec_from_file_location(module_name, file, loader=loader)
    assert spec is not None
    module = sys.modules[module_name] = importlib.util.module_from_spec(spec)
    try:
        # Not exec_module: its bytecode cache goes by size and whole seconds, and can miss an edit.
        exec(loader.source_to_code(file.read_bytes(), file), vars(module))
    except BaseException:
        del sys.modules[module_name]
        raise
    return module
