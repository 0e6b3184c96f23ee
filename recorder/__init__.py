"""Runs policies in environments and hands the episodes to `rollbook.schema`.

Everything public here is exported by `rollbook` itself. The modules are internal.
"""
