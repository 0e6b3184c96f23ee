"""Scenes: what a simulator draws, as plain arrays. "Scenes" in docs/format.md is the specification.

`model` says what a scene holds and checks it, `geometry` places its shapes and cameras, and `stored` reads it.
"""
