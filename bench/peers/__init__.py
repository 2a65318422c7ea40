"""What the entry is measured against.

Each module has `prepare(data)`, which does all that can be done to the weights beforehand and
returns the call to time, and `check(data, output)`, which answers as `check_implementation` does.
"""


class NotInstalled(ImportError):
    """Raised by `prepare` when the peer's package is absent."""
