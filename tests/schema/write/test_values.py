"""Whatever goes in comes back, bit for bit."""

import enum
import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given, strategies as st
from hypothesis.extra import numpy as hnp

import rollbook
from support import Counter, Scripted, assert_same, blocks_of, data_warnings, write


def record(db, *args, **kwargs):
    return db.record(Scripted(*args, **kwargs), "random")[0]


def test_small_uint8_arrays_and_noise_are_exact(db):
    rng = np.random.default_rng(0)
    v, stack, noise = (
        rng.integers(256, size=(4, *shape), dtype=np.uint8) for shape in [(3,), (2, 64, 64), (32, 32, 3)]
    )
    assert_same(record(db, [{"v": v[t], "stack": stack[t]} for t in range(4)])["observation"], {"v": v, "stack": stack})
    assert_same(record(db, list(noise))["observation"], noise)


def test_each_field_keeps_its_dtype_and_value(db):
    row = {"a": np.uint8(255), "b": np.float64(1 + 2**-40), "c": np.int64(2**53 + 1), "d": True}
    episode = record(db, [row] * 3, rewards=[0, 0.5])
    assert_same(episode["observation"], {key: np.array([value] * 3) for key, value in row.items()})
    assert_same(episode["reward"], np.array([0, 0.5]))
    assert episode.total_reward == 0.5
    assert db.sql("select observation from steps").fetchall() == [(row,)] * 2


def test_reused_buffers_are_copied_at_once(db):
    class Reusing(Counter):
        observation, info, frame = np.zeros(1), {"n": np.zeros(1), "deep": {}}, np.zeros((40, 40, 3), np.uint8)
        action_space = spaces.Box(0, 9, (1,))

        def observe(self):
            self.observation[:] = self.t
            return self.observation

        def tell(self):
            self.info["n"][:] = self.info["deep"]["n"] = self.t
            return self.info

        def render(self):
            self.frame[:] = self.t
            return self.frame

        def step(self, action):
            action[:] = -1
            return super().step(action)

    buffer = np.zeros(1)

    def policy(observation):
        buffer[:] = observation
        observation[:] = -1
        return rollbook.Decision(buffer, copy=buffer)

    episode = db.record(Reusing(), policy, frames=True)[0]
    assert episode["observation"].ravel().tolist() == episode["frame"][:, 0, 0, 0].tolist() == [0, 1, 2, 3]
    assert episode["action"].ravel().tolist() == episode["copy"].ravel().tolist() == [0, 1, 2]
    assert episode["info.n"].ravel().tolist() == episode["info.deep.n"].tolist() == [1, 2, 3]
    assert episode.reset_info["deep"] == {"n": 0}


def test_how_episodes_end(db):
    run = db.record(Counter(lambda seed: [2, None, 3][seed]), "random", episodes=3, seed=0, max_steps=3)
    expected = [(True, False), (False, True), (True, True)]
    assert [(episode.terminated, episode.truncated) for episode in run] == expected
    assert db.sql("select terminated, truncated from episodes").fetchall() == expected
    assert db.sql("select episode, t, terminated, truncated from steps where terminated or truncated").fetchall() == [
        (0, 1, True, False),
        (1, 2, False, True),
        (2, 2, True, True),
    ]
    assert run[2]["truncated"].tolist() == [False, False, True]


def test_memory_does_not_grow_with_an_episode_of_frames(db):
    noise = np.random.default_rng(0).integers(256, size=(33, 128, 128, 3), dtype=np.uint8)

    class Noisy(Counter):
        def render(self):
            return noise[self.t % 33]

    def peak(steps):
        tracemalloc.start()
        run = db.record(Noisy(steps), "random", frames=True)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert_same(run[0].read("frame", -1), noise[steps % 33][None])
        return most

    peak(1)
    assert peak(10_000) < peak(1_000) + 8e6  # The 9,000 more frames are 442 MB. Chunks in flight are 1.6 MB each.


def test_the_work_of_adding_a_run_does_not_grow(db, monkeypatch):
    from rollbook.schema.storage.folder import DatabaseFolder

    reads, label = [], DatabaseFolder.label
    monkeypatch.setattr(DatabaseFolder, "label", lambda self, run_id: reads.append(run_id) or label(self, run_id))
    for number in range(60):
        write(rollbook.open(db.path), f"run{number}")
    assert len(reads) <= 60 and not (db.path / "index.sqlite").exists()


@pytest.mark.parametrize("dtype", "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split())  # noqa: SIM905
@pytest.mark.parametrize("shape", [(), (0,), (2, 3), (1024,), (1025,), (40, 40)])
def test_every_bit_pattern_survives(db, dtype, shape):
    size = 70 * int(np.prod(shape)) * np.dtype(dtype).itemsize
    values = np.random.default_rng(0).integers(2 if dtype == "?" else 256, size=size, dtype=np.uint8)
    values = values.view(dtype).reshape(70, *shape)
    episode = record(db, list(values))
    assert_same(episode["observation"], values)
    assert_same(episode.read("observation", 31, 66), values[31:66])
    assert db.sql("select count(*) from steps").fetchall() == [(69,)]


def test_strides_and_byte_order_do_not_matter(db):
    grid = np.arange(2400, dtype=np.int32).reshape(40, 60)
    views = [grid[::-1, ::-1], np.asfortranarray(grid), grid.astype(">i4")]
    assert_same(record(db, views)["observation"], np.array([grid[::-1, ::-1], grid, grid]))


@pytest.mark.parametrize("shape", [(), (2,), (50, 50)])
def test_a_dtype_that_changes_is_widened(db, shape):
    rows = [np.full(shape, 16_777_217, np.int32)] * 6000 + [np.full(shape, 0.1, np.float32), np.full(shape, True)]
    rows = rows[-100:] if len(shape) == 2 else rows
    assert_same(record(db, rows)["observation"], np.array([row.astype(np.float64) for row in rows]))


@pytest.mark.parametrize("rows", [[2**53 + 1, 0.5], [0.5, 2**53 + 1], [-1, 2**63], [2**63, -1]])
def test_values_that_no_dtype_holds_are_refused_in_an_observation_and_kept_in_an_info(db, rows):
    with pytest.raises(rollbook.Error, match=r"'observation' changed from \w+ to \w+"):
        record(db, rows)
    stored = record(db, [0, 0, 0], infos=[{}, *({"x": x} for x in rows)])["info.x"]
    assert [x.item() for x in stored] == rows


def test_python_integers_past_int64(db):
    assert_same(record(db, [1, 2**64 - 1, 2])["observation"], np.array([1, 2**64 - 1, 2], np.uint64))


def test_infos_that_nest_and_change_keys(db):
    episode = record(db, [0] * 4, infos=[{}, {"x": 1}, {"x": 2.5, "y": "hit"}, {"episode": {"r": 3}}])
    assert episode.reset_info == {}
    assert episode["info.x"].tolist() == [1, 2.5, None]
    assert episode["info"]["y"].tolist() == [None, "hit", None]
    assert episode["info.episode.r"].tolist() == [None, None, 3]
    assert episode.read("info.x", 1, 3).tolist() == [2.5, None]
    assert np.isnan(episode["info.x"].data[2])
    assert db.sql("select info.x, info.y, info.episode.r from steps").fetchall() == [
        (1, None, None),
        (2.5, "hit", None),
        (None, None, 3),
    ]


def test_any_key_is_kept(db):
    info = {"a/b": 1, "a.b": 2, "a_b": 3, "": 4, "\0": 5, "X": 6, "x": 7, 0: 8, "q\"'": 9, "TimeLimit.truncated": 10}
    episode = record(db, [0, 0], infos=[info, info])
    assert episode.reset_info == info
    assert {key: column.item() for key, column in episode["info"].items()} == info
    assert episode["info.TimeLimit.truncated"].tolist() == [10]
    assert sorted(db.sql("select info from steps").fetchall()[0][0].values()) == list(range(1, 11))
    assert db.sql('select info."a.b", info.X_1, info.x_2 from steps').fetchall() == [(2, 6, 7)]


def test_what_is_not_data_is_left_out_with_one_warning(db):
    class Mood(enum.Enum):
        CALM = "calm"

    loop = {}
    loop["again"] = loop
    info = {"sim": object(), "deep": {"ok": 1, "f": print}, "mood": Mood.CALM, "loop": loop}
    with data_warnings() as caught:
        episode = record(db, [0] * 4, infos=[{}, info, info, info])
    assert [str(warning.message)[:11] for warning in caught] == ["info.sim is", "info.deep.f", "info.loop.a"]
    assert episode["info.deep.ok"].tolist() == [1, 1, 1] and episode["info.mood"].tolist() == ["calm"] * 3
    with pytest.raises(rollbook.Error, match=r"'observation' holds a\w* object"):
        record(db, [object(), object()])


def test_a_vector_reward_is_kept_whole_and_summed(db):
    episode = record(db, [0] * 3, rewards=[np.float32([1, 2]), np.float32([0.5, 4])])
    assert_same(episode["reward_vector"], np.float32([[1, 2], [0.5, 4]]))
    assert_same(episode["reward"], np.array([3, 4.5]))


def test_nan_and_infinite_rewards_stay_what_they_are(db):
    for reward in (np.nan, np.inf, -np.inf):
        record(db, [0, 0], rewards=[reward])
    for database in (db, rollbook.open(db.path)):  # From the shards, then from the index.
        found = database.sql("select total_reward from episodes").fetchall()
        np.testing.assert_equal(found, [(np.nan,), (np.inf,), (-np.inf,)])


def test_reading_a_run_joins_episodes_that_differ(db):
    with db.writer("mixed") as writer:
        for extra in ({"x": np.int8([1, 2])}, {}, {"x": [0.5, None]}, {"x": np.int8([3, 4])}):
            writer.add_episode([0, 1, 2], [0, 0], [1, 1], terminated=True, truncated=False, **extra)
    assert writer.run.read("x").tolist() == [1, 2, None, None, 0.5, None, 3, 4]
    assert writer.run.read("observation").tolist() == [0, 1, 2] * 4
    assert writer.run.read("next_observation").tolist() == [1, 2] * 4
    assert writer.run.read("t").tolist() == [0, 1] * 4


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (dict.fromkeys(range(4097), 0), "more than 4,096 different keys"),
        (np.broadcast_to(np.uint8(0), 2**28 + 1), "The limit is"),
    ],
)
def test_limits(db, value, message):
    with pytest.raises(rollbook.Error, match=message):
        record(db, [value, value])


_leaves = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**64 - 1),
    st.floats(allow_nan=False),
    st.text(max_size=4),
    st.binary(max_size=4),
    hnp.arrays(
        st.sampled_from(["i2", "f4"]), hnp.array_shapes(max_dims=2, min_side=0, max_side=3), elements=st.integers(-9, 9)
    ),
)
_values = st.recursive(
    _leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.sampled_from(["a", "b", "A", 1]), inner, max_size=3)
    ),
    max_leaves=6,
)


def plain(value):
    """Python's own values, which compare exactly across int and float."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, tuple | list):
        return type(value)(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def scalars(value):
    if isinstance(value, dict | tuple | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in scalars(item)]
    return [] if value is None else [value]


@example([[None], [()]])
@example([[[False], [(None, False)]], [[[], (None,)]]])
@example([[np.ones((1, 1), np.int16), [False, []]]])
@example([[[2**53 + 1, 0.0]]])
@given(st.lists(st.lists(_values, min_size=1, max_size=5), min_size=1, max_size=3))
def test_any_mixture_of_values_comes_back_in_python_and_in_sql(tmp_path_factory, episodes):
    from rollbook.schema.read import decode

    with rollbook.open(tmp_path_factory.mktemp("lab")) as db:
        with db.writer("any") as writer:
            for rows in episodes:
                zeros, infos = [0] * len(rows), [{"v": row} for row in rows]
                writer.add_episode([0, *zeros], zeros, zeros, terminated=True, truncated=False, info=infos)
        for episode, rows in zip(writer.run, episodes, strict=True):
            stored = episode._open().find("info.v")
            for start in range(len(rows)):
                assert plain(decode.rows(*stored, start, len(rows))) == plain(rows[start:])
            episode["info.v"]
        writer.run.read("info.v")
        found = db.sql("select info from steps order by episode, t").fetchall()
        for (got,), row in zip(found, [row for rows in episodes for row in rows], strict=True):
            got, want = scalars(got), scalars(plain(row))
            assert len(got) == len(want) and set(got) == set(want)


@pytest.mark.parametrize("size", [None, 3000])
def test_infos_with_many_optional_keys(db, monkeypatch, size):
    """The log splits such infos by key. That must change neither a value nor a digest."""

    def info(rng):
        values = {
            "number": [1, -2, 0.5, None][rng.integers(4)],
            "text": "x" * rng.integers(100),
            "image": rng.integers(256, size=(40, 40, 3), dtype=np.uint8),
            "nested": {"a": 1.0, **({"b": [1] * rng.integers(3)} if rng.random() < 0.5 else {})},
            **{f"k{i}": rng.random() for i in range(6)},
        }
        kept = [key for key in rng.permutation(list(values)).tolist() if rng.random() < (0.95 if key == "k0" else 0.5)]
        return {"always": rng.random(), **{key: values[key] for key in kept}}

    class Varied(Scripted):
        def reset(self, *, seed=None, options=None):
            rng = np.random.default_rng(seed)
            self.infos = given_infos[seed] = [info(rng) for _ in self.observations]
            if seed % 4 == 3:
                self.infos[5], self.infos[9] = None, [1, 2]
            return super().reset()

    given_infos, options = {}, {"episodes": 12, "seed": 0, "num_envs": 3}
    with blocks_of(size):
        run = db.record(lambda: Varied([0] * 15), lambda _: 0, **options)
    monkeypatch.setattr("rollbook.schema.write.log.SIGNATURES_BEFORE_SPLITTING", np.inf)
    unsplit = db.record(lambda: Varied([0] * 15), lambda _: 0, **options)
    assert [one._row["digest"] for one in run] == [one._row["digest"] for one in unsplit] and db.verify() == []
    for episode in (episode for episode in run if episode.seed % 4 != 3):
        for key in ("always", "k0", "k5", "number"):
            assert episode[f"info.{key}"].tolist() == [one.get(key) for one in given_infos[episode.seed][1:]]
