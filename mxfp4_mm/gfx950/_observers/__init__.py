"""The checks and the counters. They watch execution and never change it."""
