"""What is stored, and how it is read. docs/format.md specifies the files.

Everything public here is exported by `rollbook` itself. The modules are internal.
"""
