"""`python -m mxfp4_mm.gfx950`.

The command starts the program as a child, and waits. Every Python process below it opens a chip
of its own and writes what happens there to one journal, so no crash, `exit` or fork loses a fault.
"""
