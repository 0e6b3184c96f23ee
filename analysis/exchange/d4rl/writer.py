"""Steps as one flat HDF5 file under D4RL's names."""

import numpy as np

from ....schema.errors import Error
from .. import hdf5
from ..formats import ExportJob
from ..omissions import BAD_NAME, UniqueNames, rectangular_fields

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


def write_d4rl(job: ExportJob) -> None:
    table, omissions = job.table, job.omissions
    if any(field.has_gaps for field in table.fields_of("reward")):
        raise Error(
            "d4rl has a reward for every step or for none, and only some of these episodes have rewards. "
            'Choose those with where="total_reward is not null", or export as parquet or npz.'
        )
    # `t` follows from the order of the rows, unless it was stored for an agent.
    wanted = [field for field in table.step_fields() if field.column != "t" or table.fields_of("t")]
    fields = list(rectangular_fields(table, wanted, omissions))
    with_gaps = [field for field in fields if table.count_absent(field)]
    for field in with_gaps:
        if field.column != "next_observation":
            omissions.leave_out_field(field, "absent on some steps")
    if any(field.column == "next_observation" for field in with_gaps):
        next_fields = [field for field in fields if field.column == "next_observation"]
        with_gaps += next_fields
        if any(table.count_absent(field) < len(table.tracks) for field in next_fields):
            omissions.leave_out("next_observation", "some episodes have no final observation")

    names = UniqueNames(separator="/")
    with hdf5.new_file(job.path) as file:
        for number, field in enumerate(fields):
            name = hdf5.member_name(_D4RL_NAMES.get(field.column, field.column), field.keys[1:])
            if field in with_gaps:
                continue
            if field.column in _RESERVED or not names.claim(name):
                omissions.leave_out_field(field, BAD_NAME)
                continue
            dataset = file.create_dataset(name, (table.step_count, *field.shape), hdf5.stored_dtype(field.dtype))
            hdf5.fill(dataset, table, field, table.values, 0)
            job.report_progress((number + 1) / len(fields))

        has_steps = table.tracks["length"] > 0
        unmarked = has_steps & ~table.tracks["terminated"] & ~table.tracks["truncated"]
        if unmarked.any():
            timeouts = file["timeouts"][()]
            timeouts[table.edges[1:][unmarked] - 1] = True
            file["timeouts"][()] = timeouts
            omissions.note(f"sets timeouts at the end of {unmarked.sum():,} episodes that ended with neither flag.")
        for name, per_track in table.identifiers().items():
            if np.ma.is_masked(per_track):
                omissions.leave_out(name, "some episodes have none")
            else:
                data = np.ma.getdata(per_track)[has_steps]
                file.create_dataset(f"metadata/{name}", data=data, dtype=hdf5.stored_dtype(data.dtype))
