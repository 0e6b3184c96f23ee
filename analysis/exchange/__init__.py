"""Import and export of other tools' formats. `formats.py` lists them, and each has a module or a package.

An import runs from a format's reader through `source.py` to `importing.py` and `storing.py`, and `findings.py` collects
its warnings. The readers of demonstrations share `demonstrations.py`. `exporting.py` gives a format's writer an
`ExportJob` (`job.py`), which has the episodes as a `step_table.py` of `fields.py`, and collects what is left out.

It may import `sql`, and every part of `schema` but `maintenance`.
"""
