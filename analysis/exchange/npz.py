"""Steps as a NumPy archive: an array for each field, a row for each step, and no pickle."""

import functools
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np

from ...schema.errors import listing
from .fields import TEXT, Field
from .formats import ExportJob
from .omissions import BAD_NAME, UniqueNames, rectangular_fields, texts
from .step_table import StepTable


def write_npz(job: ExportJob) -> None:
    table, omissions = job.table, job.omissions
    fields = list(rectangular_fields(table, table.step_fields(), omissions))
    names, with_gaps = UniqueNames(), []
    # np.savez needs each array whole, so the members are written here, a block at a time.
    with zipfile.ZipFile(job.path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def write_array(
            name: str, dtype: np.dtype[Any], shape: tuple[int, ...], read: Callable[[int, int], np.ndarray]
        ) -> None:
            header = {"descr": dtype.str, "fortran_order": False, "shape": (table.step_count, *shape)}
            # Vectors of floats hardly shrink, and deflating them would take most of the time. A bare ZipInfo stores.
            entry = zipfile.ZipInfo(f"{name}.npy") if dtype.kind == "f" and len(shape) == 1 else f"{name}.npy"
            with archive.open(entry, "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for block in table.blocks(Field((), dtype, shape).row_bytes):
                    values = read(*block)
                    if values.dtype == TEXT:
                        values[np.equal(values, np.array(None))] = ""
                    member.write(values.astype(dtype, copy=False).tobytes())

        def write_absent_mask(name: str, read: Callable[[int, int], np.ndarray]) -> None:
            with_gaps.append(name)
            write_array(f"{name}.absent", np.dtype(bool), (), read)

        for number, field in enumerate(fields):
            absent = table.count_absent(field)
            if not names.claim(field.name) or (absent and not names.claim(f"{field.name}.absent")):
                omissions.leave_out_field(field, BAD_NAME)
                continue
            dtype = np.dtype(field.dtype)
            if field.text:
                dtype = _unicode_dtype(max(map(len, texts(table, field)), default=0))
            write_array(field.name, dtype, field.shape, functools.partial(table.values, field))
            if absent:
                write_absent_mask(field.name, functools.partial(table.absent, field))
            job.report_progress((number + 1) / len(fields))

        for name, per_track in table.identifiers().items():
            if not names.claim(name):
                omissions.leave_out(f"the episode's {name}", BAD_NAME)
                continue
            dtype = (
                _unicode_dtype(max(map(len, np.ma.getdata(per_track)))) if per_track.dtype == TEXT else per_track.dtype
            )
            write_array(name, dtype, (), functools.partial(_repeat_for_steps, table, np.ma.getdata(per_track)))
            if np.ma.is_masked(per_track):
                write_absent_mask(name, functools.partial(_repeat_for_steps, table, np.ma.getmaskarray(per_track)))
    if with_gaps:
        omissions.note(
            f"holds NaN, 0 or '' where {listing(with_gaps, 50)} is absent: an array NAME.absent marks those rows."
        )


def _unicode_dtype(longest: int) -> np.dtype[np.str_]:
    return np.dtype(f"<U{max(1, longest)}")


def _repeat_for_steps(table: StepTable, per_track: np.ndarray, start: int, stop: int) -> np.ndarray:
    return per_track[table.track_of(np.arange(start, stop))]
