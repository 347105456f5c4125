"""The installer, which runs as root on a board that has nothing else.

`script.py` joins these modules into one file, so no two may define the same name. They use only the
standard library, and an old Python must be able to read them, in order to say that it is too old.
"""
