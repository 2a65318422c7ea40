"""The parts of eval.py: cases, the worker process, timing, reports and the rule checks."""
