#!/usr/bin/env python
"""Test, time and check an entry for the amd-mxfp4-mm leaderboard: `python eval.py --help`."""

import os
import signal
import sys


def run() -> int:
    # Importing torch takes seconds, and an interrupt there would end in a traceback or a crash.
    usual = signal.signal(signal.SIGINT, lambda number, _: os._exit(128 + number))
    from mxfp4_mm._evaluator import cli

    signal.signal(signal.SIGINT, usual)
    return cli.main()


if __name__ == "__main__":
    sys.exit(run())
