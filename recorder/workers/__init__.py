"""Runs jobs: in this process, in a local pool, or on the user's executor. It may import `schema` and `seeding`."""
