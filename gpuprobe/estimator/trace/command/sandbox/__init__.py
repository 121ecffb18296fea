"""Running a program so that it can change nothing and reach nothing.

`client` starts `supervisor` in a process of its own, which imports only the standard library.
"""
