"""Holds steps of regular values with no encoder, and cuts out finished episodes many at a time.

Steps come in two ways, which differ only in how they wait until their episode ends:

- Many at a time, as arrays. `vector` takes a simulator's steps, and first gathers small ones into blocks with
  `small_steps`. `rollouts` takes the arrays of `Writer.add_rollout`. Both check their values with `batch_reader`, which
  gives them the form defined in `batches`, and find each row's episode with `sub_envs`. The rows then wait in a
  `step_buffer`, which has a `column` for each name and decides when to cut.
- One at a time, from plain environments. Each episode's rows wait as bytes in `plain_rows`, and `plain_episodes` turns
  many finished episodes into columns.

Either way, `cut` adds episodes of one layout to the shard together, with the bytes and digests that a `Track` would
give. An episode with irregular or wide values, or one that grows too long, moves to a `Track`, many rows at a time.
"""
