"""Checks and changes stored runs: verify, merge, compact, delete, rename, tag, note, annotate, replace columns.

Each is safe to kill, to repeat, and to run concurrently. It may import every part of `schema`.
"""
