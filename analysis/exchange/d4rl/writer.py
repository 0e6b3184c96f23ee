"""Steps as one flat HDF5 file under D4RL's names."""

import numpy as np

from ....schema.errors import Error
from .. import hdf5
from ..fields import Field
from ..job import BAD_NAME, ExportJob, UniqueNames

_D4RL_NAMES = {
    "observation": "observations",
    "next_observation": "next_observations",
    "action": "actions",
    "reward": "rewards",
    "terminated": "terminals",
    "truncated": "timeouts",
    "info": "infos",
}
# An output of one of these names would be mistaken for a standard dataset by whoever reads the file.
_RESERVED = {*_D4RL_NAMES.values(), "metadata", "episode_terminals", "terminations", "truncations", "dones"}


def write(job: ExportJob) -> None:
    table, tracks = job.table, job.table.tracks
    job.require("observation", "action")
    if any(field.has_gaps for field in table.fields_of("reward")):
        raise Error(
            "d4rl has a reward for every step or for none, and only some of these episodes have rewards. "
            'Choose those with where="total_reward is not null", or export as parquet or npz.'
        )
    # `t` follows from the order of the rows, unless it was stored for an agent.
    wanted = [field for field in table.step_fields() if field.column != "t" or table.fields_of("t")]
    if any(table.absent(field).any() for field in table.fields_of("next_observation")):
        wanted = [field for field in wanted if field.column != "next_observation"]
        if table.has_final_observations():
            job.leave_out("next_observation", "some episodes have no final observation")

    fields, names = list(job.rectangular(wanted)), UniqueNames(as_paths=True)
    with hdf5.new_file(job.path) as file:
        for number, field in enumerate(fields, 1):
            name = hdf5.member_name(_D4RL_NAMES.get(field.column, field.column), field.keys[1:])
            if table.absent(field).any():
                job.leave_out_field(field, "absent on some steps")
            elif field.column in _RESERVED or not names.claim(name):
                job.leave_out_field(field, BAD_NAME)
            else:
                hdf5.write(file, name, field, table.step_count, table.read(field), compress=False)
            job.done = number / len(fields)

        if (unmarked := ~tracks["terminated"] & ~tracks["truncated"]).any():
            timeouts = file["timeouts"][()]
            timeouts[table.edges[1:][unmarked] - 1] = True
            file["timeouts"][()] = timeouts
            job.note(f"sets timeouts at the end of {unmarked.sum():,} episodes that ended with neither flag.")
        for name, values in job.identifiers().items():
            if np.ma.is_masked(values):
                job.leave_out(name, "some episodes have none")
            else:
                hdf5.write(file, f"metadata/{name}", Field((name,), values.dtype), len(values), [values])
