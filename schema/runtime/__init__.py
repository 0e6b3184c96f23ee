"""What every part needs of its process: terminal output and signals.

It may import the modules at the top of `schema`, and no sub-package.
"""
