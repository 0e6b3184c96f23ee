"""Measures a policy by its stored outputs: entropy, KL divergence, the critic's error, actions and clusters."""

import collections
import math
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from ...schema.episode import Episode
from ...schema.errors import Error, warn
from ...schema.run import Run
from ...schema.storage.files import retry_if_removed
from ..episode_data import policy_outputs
from ..episode_data.series import CHOICE_COLUMNS, base_name
from . import information
from .batches import Batch, Episodes, Part, batches_of, parts_of
from .columns import names_of
from .formulas import Floats
from .information import as_floats

MEASURES = ("entropy", "disagreement", "kl", "value", "realised_return", "value_bias", "value_rmse")

_RUN_COLUMNS = {"env": pa.string(), "sweep": pa.string(), "checkpoint_step": pa.int64()}
_ACTION_USE_SCHEMA = pa.schema(
    {"run": pa.string(), "agent": pa.string(), "dimension": pa.int64(), "action": pa.int64()}
    | {"label": pa.string(), "steps": pa.int64(), "share": pa.float64()}
)


class _ActionDimension(NamedTuple):
    """One dimension of one agent's action in one run."""

    run: Run
    agent: str
    dimension: int


class _Gaussian(NamedTuple):
    mean: Floats  # [T, dimensions]
    std: Floats


def diagnostics(
    episodes: Episodes, *, column: str | None = None, against: str | None = None, gamma: float | None = None
) -> pa.Table:
    """Measure the policy in each episode. Returns a row for each agent in each, ready for `summary`.

    After the columns that identify the row come these means, over the steps that store the outputs: a branch's
    copied steps do not. They are NULL where no step does.

    - `entropy`, of the heads' average if there are heads, summed over the action's dimensions. For a
      Gaussian, it is that of `mean` and `std`: before any tanh or clipping.
    - `disagreement` between the heads, summed likewise.
    - `kl`: KL(column || against), on the same states.
    - `value`, the `realised_return` that followed, their difference `value_bias`, and `value_rmse`. The return
      of a truncated episode is bootstrapped from its last value, which is itself left out of the comparison.
      Where `load_sb3` found that rewards were normalised in training, values are scaled back.

    Args:
        column: `probs`, `logits`, or the `mean` of a Gaussian, perhaps derived. By default the first of those.
        against: Another such column to compare with, for example "derived.new.probs".
        gamma: The discount that the critic was trained with. By default the checkpoint's, under `load_sb3`, and
            otherwise the run's.
    """
    names_of([name for name in (column, against) if name is not None])  # Checks them.
    return _diagnostics(parts_of(episodes), column, against, gamma)


@retry_if_removed
def _diagnostics(parts: list[Part], column: str | None, against: str | None, gamma: float | None) -> pa.Table:
    tables, places = [], []
    missing_counts: collections.Counter[tuple[str, str]] = collections.Counter()
    for batch in batches_of(parts):
        absent = [name for name in (column, against) if name is not None and not batch.columns.has(name)]
        missing_counts.update({(batch.example.run.name, name): len(batch.places) for name in absent})
        measures = {}
        if batch.lengths.any() and column not in absent:
            try:
                measures = _policy_measures(batch, column, None if against in absent else against)
                measures |= _value_measures(batch, column, gamma)
            except Error as error:
                raise Error(f"{_title(batch)}: {error}") from None
        unknown = pa.nulls(len(batch.places), pa.float64())
        tables.append(pa.table(_identities(batch) | {name: measures.get(name, unknown) for name in MEASURES}))
        places.append(batch.places)
    table = pa.concat_tables(tables).take(np.argsort(np.concatenate(places), kind="stable"))
    for name in (column, against):
        if sum(count for (_, missing), count in missing_counts.items() if missing == name) == len(table):
            batch.read(name or "")  # No episode has it. This raises an error that suggests similar names.
    for (run_name, name), count in missing_counts.items():
        warn(f"run {run_name!r} has no {name} in {count:,} of its episodes, so their measures of it are NULL.")
    if gamma is not None and table["value"].null_count == len(table):
        warn("gamma has no effect, since these episodes store no critic's value to judge. Leave it out.")
    return table


def _title(batch: Batch) -> str:
    agent = f"agent {batch.columns.agent!r} in " if batch.columns.agent else ""
    return f"{agent}run {batch.example.run.name!r}"


def _identities(batch: Batch) -> dict[str, pa.Array]:
    """The columns that say which agent and episode a row is of."""
    run, rows, description = batch.example.run, batch.columns.episodes, dict(batch.example._snapshot.description)
    of_run = {name: pa.scalar(description[name], type_) for name, type_ in _RUN_COLUMNS.items()}
    return {name: pa.repeat(one, len(rows)) for name, one in ({"run_id": run.id, "run": run.name} | of_run).items()} | {
        "episode": pa.array(rows["episode"]),
        "agent": pa.repeat(batch.columns.agent, len(rows)),
        "seed": pa.array(rows["seed"], mask=rows["has_seed"] == 0),
        "length": pa.array(batch.lengths),
    }


def _means(values: Floats, counted: NDArray[np.bool_], batch: Batch, then: np.ufunc = np.positive) -> pa.Array:
    """`then` of each episode's mean of values [T], over the steps [T] that are counted. It is NULL if none is."""
    sums, counts = np.zeros((2, len(batch.lengths)))
    starts = (np.cumsum(batch.lengths) - batch.lengths)[some := batch.lengths > 0]
    sums[some], counts[some] = np.add.reduceat(np.where(counted, values, 0), starts), np.add.reduceat(counted, starts)
    return pa.array(then(sums / counts.clip(1)), mask=counts == 0)


def _is_stored(values: np.ndarray) -> NDArray[np.bool_]:
    """Which steps [T] of a column have a value. A NaN is one."""
    if not np.ma.is_masked(values):
        return np.ones(len(values), bool)
    return np.ma.count(values.reshape(len(values), -1), axis=1) > 0


def _policy_measures(batch: Batch, column: str | None, against: str | None) -> dict[str, pa.Array]:
    """Each episode's entropy, disagreement and KL divergence, as far as the stored outputs give them."""
    has = batch.columns.has
    stored = (name for name in ("probs", "logits", "mean") if has(name) and (name != "mean" or has("std")))
    column = column or next(stored, None)
    if column is None:
        if against is not None:
            raise Error(f"there are no probs, logits, or mean and std to compare with {against}. Name a column.")
        return {}
    p, has_p = _distribution(batch, column)
    q, has_q = (None, has_p) if against is None else _distribution(batch, against)
    if q is not None and (isinstance(p, _Gaussian) != isinstance(q, _Gaussian) or p[0].shape[-1] != q[0].shape[-1]):
        raise Error(f"{column} and {against} are not distributions over the same choices.")
    steps = {}
    if isinstance(p, _Gaussian):
        with np.errstate(divide="ignore", invalid="ignore"):
            steps["entropy"] = np.log(p.std) + np.log(2 * np.pi * math.e) / 2
            if isinstance(q, _Gaussian):
                steps["kl"] = np.log(q.std / p.std) + (p.std**2 + (p.mean - q.mean) ** 2) / (2 * q.std**2) - 0.5
    else:
        steps["entropy"] = information.entropy(p.mean(axis=1))
        if p.shape[1] > 1:
            steps["disagreement"] = information.disagreement(p)
        if isinstance(q, np.ndarray):
            steps["kl"] = information.kl(p.mean(axis=1), q.mean(axis=1))
    return {
        name: _means(values.sum(axis=1), has_p & has_q if name == "kl" else has_p, batch)
        for name, values in steps.items()
    }


def _distribution(batch: Batch, column: str) -> tuple[Floats | _Gaussian, NDArray[np.bool_]]:
    """A Gaussian, or probabilities [T, heads, dimensions, K], and which steps [T] store it."""
    values, meaning = as_floats(stored := batch.read(column), column), base_name(column)
    if meaning == "mean":
        std = as_floats(batch.read(policy_outputs.sibling_column(column, "std")), "std")
        mean, std = values.reshape(len(values), -1), std.reshape(len(values), -1)
        if std.shape[1] not in (1, mean.shape[1]):
            raise Error(f"{column} has {mean.shape[1]} values a step, but its std has {std.shape[1]}.")
        return _Gaussian(mean, np.broadcast_to(std, mean.shape)), _is_stored(stored)
    if values.ndim < 2 or meaning == "q_values":
        raise Error(f"{column} is not a distribution. Name probabilities, logits, or the mean of a Gaussian.")
    values = values.reshape(-1, *_heads_and_dimensions(batch.example, column, values.shape[1:-1]), values.shape[-1])
    if meaning != "logits":
        return values, _is_stored(stored)
    if batch.columns.has("action_mask"):
        illegal = policy_outputs.illegal_in(batch.read("action_mask"), batch.example, column, values.shape)
        if illegal is None:
            raise Error(f"action_mask does not fit {column}, so the distribution is not known. Store probs.")
        values = np.where(illegal, -np.inf, values)
    with np.errstate(invalid="ignore"):
        exponentials = np.exp(values - values.max(axis=-1, keepdims=True))
    return exponentials / exponentials.sum(axis=-1, keepdims=True), _is_stored(stored)


def _heads_and_dimensions(episode: Episode, column: str, shape: tuple[int, ...]) -> tuple[int, int]:
    """The numbers of ensemble heads and of action dimensions, from the axes between the steps and the choices.

    Axes that match the stored action are its dimensions. One extra axis in front of them is the heads.
    """
    size = int(np.prod(shape))
    if size == 1:
        return 1, 1
    actions = as_floats(episode.read(_action_column(episode), 0, 1), _action_column(episode))
    if size == actions.size:
        return 1, size
    if size // shape[0] == actions.size:
        return shape[0], actions.size
    raise Error(
        f"{column} has the axes {shape} before its choices and {_action_column(episode)} has the shape "
        f"{actions.shape[1:]}, so heads cannot be told from dimensions. Pass the array to analysis.entropy or "
        "analysis.disagreement."
    )


def _action_column(episode: Episode) -> str:
    """The column of what the policy picked: `choice` where that is stored, and otherwise `action`."""
    return "choice" if "choice" in episode else "action"


def _value_measures(batch: Batch, column: str | None, gamma: float | None) -> dict[str, pa.Array]:
    """The critic's values against the discounted returns that followed. Empty without values or rewards."""
    name, lengths = policy_outputs.sibling_column(column, "value"), batch.lengths
    if not (batch.columns.has(name) and batch.columns.has("reward")):
        return {}
    values, rewards = as_floats(stored := batch.read(name), name), as_floats(batch.read("reward"), "reward")
    if values.size != len(values):
        raise Error(f"{name} has the shape {values.shape[1:]} at each step, and a critic's estimate is one number.")
    training = policy_outputs.policy_facts(batch.example, column)
    gamma = training.get("gamma", batch.example._snapshot.description["gamma"]) if gamma is None else gamma
    values, counted = values.ravel() * training.get("reward_scale", 1.0), _is_stored(stored)
    # The last value of a cut episode stands for the rest of it.
    tails = np.cumsum(lengths)[(batch.columns.tracks["terminated"] == 0) & (lengths > 0)] - 1
    rewards[tails], counted[tails] = values[tails], False
    returns = information.discounted_sums(rewards, lengths, gamma)
    with np.errstate(invalid="ignore"):
        errors = values - returns
    found = {"value": values, "realised_return": returns, "value_bias": errors}
    means = {name: _means(steps, counted, batch) for name, steps in found.items()}
    return means | {"value_rmse": _means(errors**2, counted, batch, np.sqrt)}


def action_use(episodes: Episodes) -> pa.Table:
    """Count how often each discrete action was taken, or each `choice` where that is stored.

    Returns `run`, `agent`, `dimension` (0 for a plain action), `action`, its `label`, `steps`, and `share`:
    the fraction of that agent's steps. An action that was never taken has a row too, if the run's action
    space or stored outputs show that it exists.
    """
    return _action_use(parts_of(episodes))


@retry_if_removed
def _action_use(parts: list[Part]) -> pa.Table:
    counts: dict[_ActionDimension, collections.Counter[int]] = {}
    labels: dict[_ActionDimension, dict[int, str | None]] = {}
    for batch in batches_of(sorted(parts, key=lambda part: part.places.min(initial=2**62))):
        if not batch.lengths.any():
            continue
        actions = batch.read(column := _action_column(batch.example))
        if not isinstance(actions, np.ndarray) or actions.dtype.kind not in "biu":
            raise Error(
                f"{_title(batch)}: {column} is not whole numbers, so there is nothing to count. "
                "For continuous actions, draw a visitation map of them."
            )
        for dimension, taken in enumerate(actions.reshape(len(actions), -1).T):
            key = _ActionDimension(batch.example.run, batch.example.agents[0], dimension)
            if key not in counts:
                labels[key] = _action_labels(batch.example, dimension)
                counts[key] = collections.Counter(dict.fromkeys(labels[key], 0))
            distinct, repeats = np.unique(np.ma.compressed(taken), return_counts=True)
            counts[key].update(dict(zip(map(int, distinct.tolist()), repeats.tolist(), strict=True)))
    rows = []
    for key, counter in counts.items():
        total = counter.total() or math.nan
        for action, steps in sorted(counter.items()):
            rows.append((key.run.name, key.agent, key.dimension, action, labels[key].get(action), steps, steps / total))
    return pa.Table.from_pylist(
        [dict(zip(_ACTION_USE_SCHEMA.names, row, strict=True)) for row in rows], _ACTION_USE_SCHEMA
    )


def _action_labels(episode: Episode, dimension: int) -> dict[int, str | None]:
    """The discrete actions known to exist in one dimension, each with its label or None."""

    def in_dimension(attribute: ArrayLike) -> int:
        """An attribute of the space, which is one number for all dimensions or one for each."""
        return int(np.ravel(attribute)[dimension if np.ndim(attribute) else 0])

    space = {} if "choice" in episode else policy_outputs.action_space(episode)
    columns = [
        name for name in CHOICE_COLUMNS if name != "action_mask" or not policy_outputs.uses_action_table(episode)
    ]
    count = 2 if space.get("type") == "MultiBinary" else in_dimension(space.get("nvec", space.get("n", 0)))
    if not count and not space:
        stored = (episode.read(name, 0, 1) for name in columns if name in episode)
        count = next((row.shape[-1] for row in stored if isinstance(row, np.ndarray) and row.ndim > 1), 0)
    label_columns = columns
    # The labels of a vector action name its dimensions, so only a scalar action's labels name its values.
    if np.ndim(episode.read(_action_column(episode), 0, 1)) == 1:
        label_columns = [_action_column(episode), *columns]
    given = (episode.run.labels.get(name) for name in label_columns)
    names = next((names for names in given if names and count in (0, len(names))), [None] * count)
    return dict(enumerate(names, in_dimension(space.get("start", 0))))


def clusters_by_run(parts: list[Part], column: str, count: int) -> pa.Table:
    """`top_clusters` of each agent in each run, over all the steps that store the column."""
    pooled: dict[tuple[str, str], list[Floats]] = collections.defaultdict(list)
    for batch in batches_of(parts):
        memberships = as_floats(stored := batch.read(column), column)
        pooled[batch.example.run.name, batch.example.agents[0]].append(memberships[_is_stored(stored)])
    tables = []
    for (run, agent), arrays in pooled.items():
        if len({array.shape[1:] for array in arrays}) > 1:
            raise Error(f"{column} changes its shape within run {run!r}. Choose episodes with --where.")
        top = information.top_clusters(np.concatenate(arrays), count, remainder=True)
        tables.append(top.add_column(0, "run", [[run] * len(top)]).add_column(1, "agent", [[agent] * len(top)]))
    note = f"{column}, pooled over all steps. The row with no cluster is the remainder, 1 less the sum of them all."
    return pa.concat_tables(tables).replace_schema_metadata({"note": note})
