"""SQL over a database with DuckDB: the tables, their types, and the scan of the steps.

It may import `schema`.
"""
