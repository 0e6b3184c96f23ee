"""An episode in progress: one track for each agent, and the rendered frames."""

import hashlib
from typing import Any, NamedTuple

import numpy as np

from .buffer.batches import Rows
from .buffer.plain_rows import PlainRows
from .change_rules import ChangeRule
from .context import WriteContext
from .encode import ColumnEncoder
from .episode_arrays import AgentNodes, ColumnNodes, EpisodeArrays
from .raggedness import AgentRaggedness
from .track import Totals, Track

# What an episode's digest starts with.
DIGEST_PREFIX = np.dtype(
    [("length", "<i8"), ("seed", "<u8"), ("terminated", "?"), ("truncated", "?"), ("interrupted", "?")]
)


class EpisodeRecord(NamedTuple):
    """A finalized episode: its row of a file's `episodes` table, and the arrays that the row points to."""

    number: int
    seed: int | None
    totals: Totals
    interrupted: bool
    digest: bytes
    tracks: list[Totals]  # One for each agent.
    arrays: EpisodeArrays
    columns: ColumnNodes  # Those that belong to no agent, such as the frames.
    agents: AgentNodes


class EpisodeBuffer:
    """Collects the steps of one episode.

    `length` counts the environment's steps that are stored in full. `policy_seed` seeds the policy's generator, and
    equals `seed` if that is known. In a single-agent episode, the agent's name is "".
    """

    __slots__ = (
        "ended",
        "finalized",
        "frames",
        "length",
        "number",
        "plain_rows",
        "policy_seed",
        "reset_options",
        "seed",
        "tracks",
        "with_frames",
        "write_context",
    )

    def __init__(self, number: int, seed: int | None, write_context: WriteContext, with_frames: bool = False) -> None:
        self.number = number
        self.seed = self.policy_seed = seed
        self.reset_options: dict[Any, Any] | None = None
        self.with_frames = with_frames
        self.write_context = write_context
        self.length = 0
        self.ended = self.finalized = False
        self.tracks: dict[str, Track] = {}
        self.plain_rows: PlainRows | None = None  # A single agent's steps, while it needs no track.
        self.frames: ColumnEncoder | None = None

    def track(self, agent: str = "", raggedness: AgentRaggedness = (None, None)) -> Track:
        """Create an agent's track."""
        self.tracks[agent] = track = Track(agent, self.write_context, raggedness)
        return track

    def begin_plain(self, observation: Any, info: Any) -> PlainRows | None:
        """Start the only agent's steps without a track, or return None if the reset does not allow it."""
        self.plain_rows = PlainRows.begin(observation, info)
        return self.plain_rows

    def leave_plain(self) -> Track:
        """Move the plain rows to a track."""
        assert self.plain_rows is not None
        self.plain_rows.move_to(track := self.track())
        self.plain_rows = None
        return track

    def frame(self, image: Any) -> None:
        """Store a rendered frame."""
        self._frame_encoder(0).append(image)

    def extend_frames(self, images: Rows, count: int, rows_before: int) -> None:
        """Store `count` frames, some of which may be absent, after `rows_before` observations."""
        if images is not None or self.frames is not None:
            self._frame_encoder(rows_before).extend(images, count)

    def _frame_encoder(self, absent_rows: int) -> ColumnEncoder:
        if self.frames is None:
            # A context of its own, since the frames of different episodes may differ in size.
            context = WriteContext(self.write_context.spill_file)
            self.frames = ColumnEncoder(("", "frame"), ChangeRule.FIXED, context, absent_rows=absent_rows)
        return self.frames

    def finalize(self, gamma: float, interrupted: bool) -> EpisodeRecord:
        """Compute the episode's totals and digest, and gather its arrays.

        An interrupted episode may hold part of one more step, which no reader sees.
        """
        self.finalized = True
        if self.plain_rows is not None:
            self.leave_plain()
        arrays = EpisodeArrays()
        agents, tracks = [], []
        for agent, track in self.tracks.items():
            if interrupted and not agent:
                track.terminated = track.truncated = False
            agents.append((agent, track.finish(arrays)))
            tracks.append(track.totals(min(track.complete_steps(), self.length), gamma))
        totals = tracks[0] if "" in self.tracks else _sum_over_agents(tracks, self.length, interrupted)

        identity = totals.length, self.seed or 0, totals.terminated, totals.truncated, interrupted
        # Frames stay out of the digest, so that adding them later does not change the episode's identity.
        digest = hashlib.sha256(np.array(identity, DIGEST_PREFIX).tobytes())
        for (path, dtype, _), column_buffer in zip(arrays.keys, arrays.column_buffers, strict=True):
            if column_buffer.wide:
                column_buffer.spill()
            digest.update(digest_array_header(path[-1], dtype.kind, column_buffer.row_bytes))
            for part in column_buffer.digest_parts():
                digest.update(part)
        columns = self._finish_frames(arrays)
        key = digest.hexdigest()[:32].encode()
        return EpisodeRecord(self.number, self.seed, totals, interrupted, key, tracks, arrays, columns, tuple(agents))

    def _finish_frames(self, arrays: EpisodeArrays) -> ColumnNodes:
        return () if self.frames is None else (("frame", self.frames.finish(arrays)),)


def digest_array_header(name: str, kind: str, row_bytes: int) -> bytes:
    """The bytes that precede each array in an episode's digest."""
    return f"{name}{kind}{row_bytes}".encode("utf-8", "surrogatepass")


def _sum_over_agents(tracks: list[Totals], length: int, interrupted: bool) -> Totals:
    return Totals(
        length,
        sum([track.total_reward for track in tracks], 0.0),
        sum([track.discounted_return for track in tracks], 0.0),
        not interrupted and all(track.terminated for track in tracks),
        not interrupted and any(track.truncated for track in tracks),
    )
