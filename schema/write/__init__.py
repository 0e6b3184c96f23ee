"""The way from a step to a file. It may import `storage`, `read` and `runtime`.

The modules, in the order in which a value passes through them:

1. `writer`: the public `Writer`, which takes whole episodes and splits their columns into steps with `rows`.
   The recorder starts at 2, or in `buffer`.
2. `episode_buffer`: an episode in progress, with a track for each agent.
3. `track`: one agent's observations, actions, rewards, infos and policy outputs, with an encoder for each column.
4. `encode`: flattens a column's values, which may be nested or ragged, into arrays of one dtype and shape.
   `variants` stores its numbers and text, and `change_rules` says which changes of type and shape it accepts.
5. `column_buffer`: the bytes of one such array. Full blocks are compressed into a temporary file.
6. `file_writer`: takes each episode as it ends, has its buffer finalized, and decides when to publish a shard.
   `run_writer` adds the creation of a run and its closing.
7. `episode_arrays`: the flat arrays of a finalized episode.
8. `shard_writer`: joins the arrays of many episodes, and writes them as one HDF5 file, a shard. `text_compression`
   compresses its text.

`buffer/` replaces 3 to 5 and 7 for episodes of regular, narrow values, with the same result.
It passes the others to 2.

Beside the path: `context` is the state that a run's columns share, `raggedness` is what a space tells the encoder
in advance, and `additions` has the buffers for frames and derived columns that are added to stored episodes.
"""
