"""Where a database's files live, and what is known about them. From the bottom up:

- `files`: atomic writes to local files. `windows` has what they need there.
- `store`: the protocol for listing, reading and writing files, which `disk` and `s3` implement.
- `folder`: which file goes where in a database. `scratch` does the same for the index.
- `file_summary`: one HDF5 file's metadata. `index` caches these in SQL.
- `parts`: which parts of `part=` jobs make one run. `notes` and `versions`: which notes and derived columns count.
- `snapshot`: one run's episodes at one moment, worked out from its files' summaries.
- `catalog`: keeps the snapshots up to date, and finds runs by name.

It may import `read` and `runtime`.
"""
