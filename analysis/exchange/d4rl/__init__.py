"""Flat HDF5 files with a row for each step, under D4RL's names. It imports no other format."""
