"""Remembers the runs that queries have read, so that statistics can look up a `run_id` in any table of results."""

from ...schema.storage.snapshot import Snapshot

# By run id, the snapshot that the latest query saw. It outlasts the database, as the rows that were fetched do.
QUERIED_RUNS: dict[str, Snapshot] = {}
