"""verify, merge, compact, delete, rename, tag and note. Each is safe to kill, to repeat, and to run concurrently.

It may import every part of `schema`.
"""
