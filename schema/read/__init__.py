"""Reads columns from a shard, which is one HDF5 file of a run, and verifies every checksum on the way.

`datasets` reads chunks, `shard` finds an episode's rows, and `decode` rebuilds the recorded values.
`rearrange` joins and reorders those. It may import the modules at the top of `schema`, and no sub-package.
"""
