"""Errors by which torch says that it was built without a GPU. They are no fault of the program."""

import re

from .._host.current import not_emulated

_WITHOUT_A_GPU = re.compile(
    "Torch not compiled with CUDA|not linked with support for cuda|have NCCL built in"
    "|amdsmi does not seem to be installed"
)
_NOTE = "This is a limit of the virtual MI355X."


def record_if_limit(error: BaseException | None) -> None:
    """For an exception that has ended a test or the program."""
    if error and _WITHOUT_A_GPU.search(str(error)) and _NOTE not in getattr(error, "__notes__", ()):
        not_emulated(f"this needs a torch that was built for ROCm: {error}")
        error.add_note(_NOTE)
