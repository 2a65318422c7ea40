"""Runs any GPU program on the virtual MI355X: `python -m mxfp4_mm.gfx950 --help`."""

import sys

from ._command.cli import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
