"""The types of the JSON that a database stores. docs/format.md gives the meaning of each key."""

from typing import Any, Literal, NotRequired, TypedDict

FileKind = Literal["run", "episodes", "derived", "frames", "scenes", "asset", "replacement", "deletion", "notes"]


class SpaceDescription(TypedDict, total=False):
    """A Gymnasium space: its class name, its `str`, and those of its attributes that are small."""

    type: str
    text: str
    shape: list[int]
    dtype: str
    n: int | list[int]
    nvec: list[Any]
    start: int | list[Any]
    low: float | list[Any]
    high: float | list[Any]
    min_length: int
    max_length: int
    characters: str
    stack: bool
    spaces: "dict[str, SpaceDescription] | list[SpaceDescription]"
    feature_space: "SpaceDescription"
    node_space: "SpaceDescription"
    edge_space: "SpaceDescription"


class AgentSpaces(TypedDict, total=False):
    """One agent's observation and action spaces."""

    observation: SpaceDescription
    action: SpaceDescription


class WrapperDescription(TypedDict):
    """A wrapper around the environment, and the arguments that it was given."""

    name: str
    kwargs: dict[str, Any]


class PolicyFacts(TypedDict, total=False):
    """What is needed to interpret a policy's outputs. Stored under the key `policy_facts`."""

    gamma: float  # The discount that its critic was trained with.
    reward_scale: float  # What rewards were divided by in training.
    action_table: list[float]  # The action that each of its discrete outputs stands for.


class RunLabel(TypedDict):
    """The contents of run.json: the two things about a run that may change."""

    name: str
    tags: dict[str, Any]


class EnvDescription(TypedDict):
    """The part of a run's description that comes from its environment."""

    env: str | None
    env_kwargs: dict[str, Any]
    env_spec: str | None
    wrappers: list[WrapperDescription]
    spaces: dict[str, AgentSpaces]  # By agent.
    fps: float | None
    turn_based: NotRequired[bool]


class PolicyDescription(TypedDict):
    """The policy that made a run, or a set of derived columns."""

    policy: str | None
    checkpoint: str | None
    checkpoint_sha256: str | None
    policy_options: NotRequired[dict[str, str | bool]]  # Those that its name shows.
    policy_digest: NotRequired[str | None]  # Of its weights, and of the options that its name leaves out.
    policy_facts: NotRequired[dict[str, PolicyFacts]]  # By agent, with "" for all.


class Parent(TypedDict):
    """The episode and step that a branch starts from."""

    run_id: str
    episode: int
    step: int | None  # None if there are several. Then there are `repeats` episodes for each of `steps`, in turn.
    steps: NotRequired[list[int]]
    repeats: NotRequired[int]


def branch_step(parent: Parent, episode: int) -> int:
    return parent["steps"][episode // parent["repeats"]] if parent["step"] is None else parent["step"]


class RunDescription(RunLabel, EnvDescription, PolicyDescription):
    """How a run was made. Every file of the run holds a copy, with the name and tags that the run had at first."""

    id: str
    created_at: str
    sweep: str | None
    checkpoint_step: int | None
    seed: int | None
    gamma: float
    max_steps: int | None
    planned_episodes: int | None
    labels: dict[str, list[str]]
    versions: dict[str, str]
    source: NotRequired[dict[str, Any]]  # What an imported dataset said about itself.
    # These two may be long, so only the run's own file holds them. Its other files have a hash in their place.
    seeds: NotRequired[list[int]]
    reset_options: NotRequired[dict[str, Any] | list[Any]]  # For all episodes, or for each.
    parent: NotRequired[Parent]
    parts: NotRequired[list[str]]  # Of a `part=` job: those that the run was known to have when the file was written.


class Closing(TypedDict):
    """What a run had when it was deleted or renamed."""

    name: str  # The run's name from then on.
    episodes: list[list[int]] | None  # The first and last of each range of numbers, or None if they are unknown.
    number: NotRequired[int]  # How many closings the run had before.
    # In place of `number`, formats 1 and 2 have the time, and the `created_at` of each part.
    at: NotRequired[str]
    parts: NotRequired[list[str]]


class Note(TypedDict):
    """A note on an episode, or on one of its steps."""

    step: int | None
    text: str


class NotesSummary(TypedDict):
    """What a file of notes and annotations holds."""

    types: dict[str, list[int]]  # By name, the types of its entries, removals aside.
    count: int
    stamp: int  # The latest.


class Format2Note(TypedDict):
    episode: int
    digest: str  # The episode's, in hexadecimal.
    step: int | None
    text: str | None  # None removes an earlier note.
    created_at: str


class FileDescription(TypedDict):
    """The `description` dataset of an HDF5 file, without its layouts."""

    format: NotRequired[int]  # Added as the file is written.
    kind: FileKind
    run: RunDescription
    whole_run: NotRequired[bool]  # In a deletion file.
    closing: NotRequired[Closing]  # In a deletion file.
    entries: NotRequired[NotesSummary]  # In a notes file.
    notes: NotRequired[list[Format2Note]]  # In its place, in format 2.
    asset: NotRequired[str]  # In an asset file: its key.
    version: NotRequired[str]  # Of frames, scenes or derived columns that replace others.
    replaces: NotRequired[list[str]]  # In a replacement file: the versions of its name that no longer count.
    # In a derived file: the name of the columns, and the keys of `PolicyDescription`.
    name: NotRequired[str]
    policy: NotRequired[str | None]
    checkpoint: NotRequired[str | None]
    checkpoint_sha256: NotRequired[str | None]
    policy_options: NotRequired[dict[str, str | bool]]
    policy_digest: NotRequired[str | None]
    policy_facts: NotRequired[dict[str, PolicyFacts]]


def policy_identity(description: FileDescription | PolicyDescription) -> tuple[str, ...]:
    """Two descriptions are of the same policy if this is equal. It sorts as docs/format.md requires.

    The checkpoint's path does not count, since a file may be moved.
    """
    return tuple(str(description.get(key) or "") for key in ("checkpoint_sha256", "policy", "policy_digest"))
