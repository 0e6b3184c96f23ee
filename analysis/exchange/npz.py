"""Steps as a NumPy archive: an array for each field, a row for each step, and no pickle."""

import zipfile
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...schema.errors import listing
from .fields import TEXT
from .job import BAD_NAME, ExportJob, UniqueNames


def write(job: ExportJob) -> None:
    table, names, with_gaps = job.table, UniqueNames(), []
    fields = list(job.rectangular(table.step_fields()))
    with zipfile.ZipFile(job.path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def add(name: str, dtype: Any, row: tuple[int, ...], blocks: Iterable[np.ndarray], absent: np.ndarray) -> bool:
            """Write an array, and which of its rows are absent. Returns False if the name cannot be used."""
            if not names.claim(name) or (absent.any() and not names.claim(f"{name}.absent")):
                return False
            _write_array(archive, name, dtype, (table.step_count, *row), blocks)
            if absent.any():
                with_gaps.append(name)
                _write_array(archive, f"{name}.absent", absent.dtype, absent.shape, [absent])
            return True

        for number, field in enumerate(fields, 1):
            dtype = _unicode_dtype(table.texts(field)) if field.text else np.dtype(field.dtype)
            blocks = (table.values(field, *block) for block in table.blocks(field._replace(dtype=dtype).row_bytes))
            if not add(field.name, dtype, field.shape, blocks, table.absent(field)):
                job.leave_out_field(field, BAD_NAME)
            job.done = number / len(fields)

        for name, per_track in job.identifiers().items():
            values = np.ma.getdata(per_track)
            values = values.astype(_unicode_dtype(values)) if values.dtype == TEXT else values
            blocks = (values[table.track_of(np.arange(*block))] for block in table.blocks(values.itemsize))
            if not add(name, values.dtype, (), blocks, np.ma.getmaskarray(per_track).repeat(table.tracks["length"])):
                job.leave_out(f"the episode's {name}", BAD_NAME)
    if with_gaps:
        job.note(f"holds NaN, 0 or '' where {listing(with_gaps, 50)} is absent: an array NAME.absent marks those rows.")


def _write_array(
    archive: zipfile.ZipFile, name: str, dtype: np.dtype[Any], shape: tuple[int, ...], blocks: Iterable[np.ndarray]
) -> None:
    """np.savez needs each array whole, so the members are written here, a block at a time."""
    # Vectors of floats hardly shrink, and deflating them would take most of the time. A bare ZipInfo stores.
    entry = zipfile.ZipInfo(f"{name}.npy") if dtype.kind == "f" and len(shape) == 2 else f"{name}.npy"
    with archive.open(entry, "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, {"descr": dtype.str, "fortran_order": False, "shape": shape})
        for values in blocks:
            if values.dtype == TEXT:
                values[np.equal(values, np.array(None))] = ""
            member.write(values.astype(dtype, copy=False).tobytes())


def _unicode_dtype(texts: Iterable[str]) -> np.dtype[np.str_]:
    return np.dtype(f"<U{max(1, max(map(len, texts), default=0))}")
