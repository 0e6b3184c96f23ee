"""The way from a step to a file. It may import `storage`, `read` and `runtime`.

On the caller's thread:

1. `flatten` copies a step's values into flat leaves, with a key that describes their structure. `specialise` makes
   that quick for a key that keeps coming.
2. `signature` makes a `Signature` of each new key, and `checks` refuses one that cannot be stored.
3. `log` appends the leaves to a block. `vector_log` does so for N sub-environments that reset by themselves.

On the writer's thread, which `run_writer` runs and `pipeline` gives its work:

4. `episodes` works out which episode each row of a sub-environment belongs to.
5. `spill` sorts a block's rows by episode, and `wide` compresses its images. Both keep their bytes in `scratch`.
6. `assemble` takes finished episodes, has `gather` make the arrays that `layouts` plans, and adds totals and digests.
7. `shard` joins those arrays and writes them as one HDF5 file.

`writer` is the public `Writer`, `rollouts` its `add_rollout`, and `new_run` creates a run.
"""
