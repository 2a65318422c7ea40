"""Test, time and check an entry for the amd-mxfp4-mm leaderboard: `python eval.py --help`."""

import sys

from mxfp4_mm._evaluator.cli import main

if __name__ == "__main__":
    sys.exit(main())
