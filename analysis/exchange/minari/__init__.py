"""Minari datasets, read and written without Minari. It imports no other format."""
