"""Measuring demonstrations: their quality, and their columns' statistics."""

import numpy as np
import pytest

import rollbook
from rollbook import analysis
from support import example, python, real, write


def store(db, name, episodes):
    """Each episode is its states, its actions and its pictures, with a row for each step."""
    with db.writer(name) as writer:
        for state, action, *camera in episodes:
            seen = {"state": state} | ({"camera": camera[0]} if camera else {})
            seen = {key: np.concatenate([rows, rows[-1:]]) for key, rows in seen.items()}
            writer.add_episode(seen, action, None, terminated=False, truncated=False)
    return writer.run


def reach(length=60, speed=1.0):
    path = np.column_stack([np.linspace(0, speed, length), np.sin(np.linspace(0, 1, length)), np.zeros(length)])
    return path, path + 0.01


def held(rows, at, count):
    return np.insert(rows, at, rows[[at] * count], axis=0)


def test_idle_ends_and_pauses_are_found_through_noise(db):
    idle = [held(held(held(rows, 59, 15), 30, 12), 0, 20) for rows in reach()]
    noisy = [rows + np.random.default_rng(0).normal(0, 3e-4, rows.shape) for rows in idle]
    still = [np.ones((9, 3))] * 2
    found = analysis.quality(store(db, "r", [reach(), idle, noisy, still, reach(2), reach()])).to_pydict()
    assert found["active_start"] == [0, 20, 20, 0, 0, 0] and found["active_stop"] == [60, 92, 92, 9, 2, 60]
    assert found["longest_pause"] == [0, 13, 13, 9, 0, 0] and found["frozen_pictures"] == [None] * 6
    assert found["duplicate_of"] == [None] * 5 + [0] and found["duplicate_of_run"][5] == "r"
    assert found["jerk"][0] == pytest.approx(np.sqrt(np.mean(np.diff(reach()[1], 3, axis=0) ** 2)))


def test_a_steady_command_and_random_actions_are_not_idle(db):
    state, _ = reach()
    run = store(db, "r", [(state, np.ones((60, 3))), (0 * state, np.random.default_rng(0).normal(size=(60, 3)))])
    found = analysis.quality(run).to_pydict()
    assert (found["active_start"], found["active_stop"], found["longest_pause"]) == ([0, 0], [60, 60], [0, 0])


def test_actions_at_their_limits(db):
    gripper = np.arange(10) % 2
    actions = [np.column_stack([np.linspace(-1, top, 10).clip(max=1), gripper]) for top in (3.5, 0)]
    assert analysis.quality(store(db, "r", [(own, own) for own in actions]))["at_limits"].to_pylist() == [0.7, 0.1]
    run = db.record("Pendulum-v1", lambda seen, context: np.float32([2 if context.t < 50 else 1.5]), seed=0)
    assert analysis.quality(run)["at_limits"].to_pylist() == [0.25]


@pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
@pytest.mark.parametrize(("name", "camera"), [("v2-gr00t", "images.ego_view"), ("v3-pusht", "image")])
def test_faults_planted_in_real_demonstrations(db, tmp_path, name, camera):
    run = db.import_(real(f"lerobot-{name}"))
    clean = analysis.quality(run).to_pydict()
    assert set(clean["duplicate_of"]) == {None} and max(clean["frozen_pictures"]) < 12
    assert (np.subtract(clean["active_stop"], clean["active_start"]) > 0.8 * np.array(list(map(len, run)))).all()
    columns = "observation.state", "action", f"observation.{camera}"
    good = [np.ma.getdata(run[0].read(column, 0, len(run[0]))) for column in columns]
    frozen = [*good[:2], good[2][np.r_[:60, [60] * 30, 90 : len(run[0])]]]
    planted = [good, [held(rows, 0, 40) for rows in good], [held(rows, 80, 50) for rows in good], frozen, good]
    store(db, "planted", planted)
    # Through a lossy video, as a frozen camera would be stored.
    again = db.import_(db.export(tmp_path / "lossy", format="lerobot", where="run = 'planted'"))
    db.annotate(found := analysis.quality(again))
    found = found.to_pydict()
    assert found["active_start"][1] == pytest.approx(40 + found["active_start"][0], abs=4)
    assert found["longest_pause"][2] >= 50 > 2 * found["longest_pause"][0]
    assert found["frozen_pictures"][3] >= 25 and found["frozen_pictures"][0] < 12
    assert found["duplicate_of"][:3] == [None] * 3 and found["duplicate_of"][4] == 0
    trimmed = db.copy(again[1], name="trimmed", start="active_start", stop="active_stop")
    assert len(trimmed[0]) <= len(run[0])


def test_the_commands(db):
    store(db, "r", [[held(rows, 0, 20) for rows in reach()], reach(), reach()])
    assert "r,0,20,80," in python("-m", "rollbook", "quality", db.path, "--annotate", "--format", "csv").stdout
    options = "--start", "active_start", "--stop", "-10", "--where", "not duplicate", "--name", "clean"
    python("-m", "rollbook", "copy", db.path, *options)
    assert list(map(len, db.run("clean"))) == [50, 50]


def test_duplicates_can_be_filtered_out_where_there_are_none(db):
    db.annotate(analysis.quality(run := write(db, lengths=(3, 4))))
    assert list(db.episodes("not duplicate")) == list(run)


@pytest.mark.parametrize("held_bytes", [1, 1 << 27])
def test_column_stats_equal_numpys(db, monkeypatch, held_bytes):
    monkeypatch.setattr("rollbook.analysis.exchange.column_stats._HELD_BYTES", held_bytes)
    rng = np.random.default_rng(0)
    run = write(
        db,
        lengths=[30, 1, 200],
        observation=lambda n: {
            "joints": rng.normal(1e6, 1, (n + 1, 2, 3)),
            "rgb": rng.integers(256, size=(n + 1, 20, 20, 3), dtype="u1"),
        },
        value=lambda n: np.ma.masked_array(rng.integers(9, size=n), np.arange(n) % 3 == 1),
        broken=lambda n: np.column_stack([np.ones(n), np.where(np.arange(n) == 5, np.nan, 1)]),
        word=lambda n: ["a"] * n,
    )
    found, seen = analysis.column_stats(run, ["observation", "value", "broken"]), run.read("observation", final=False)
    rows = {"observation.joints": seen["joints"], "observation.rgb": seen["rgb"].reshape(-1, 3)}
    for name, values in (rows | {"value": run.read("value").compressed(), "broken": run.read("broken")}).items():
        want = {key: getattr(np, key)(values.astype(float), axis=0) for key in ("min", "max", "mean", "std")}
        want |= {f"q{level:02}": np.quantile(values, level / 100, axis=0) for level in (1, 10, 50, 90, 99)}
        assert found[name].pop("count") == (231 if "rgb" in name else len(values)) and found[name].keys() == want.keys()
        for key, expected in want.items():
            np.testing.assert_allclose(found[name][key], expected, rtol=1e-9, strict=True)
    with pytest.raises(rollbook.Error, match="'word' is not real numbers"):
        analysis.column_stats(run, "word")


def test_the_example_goes_the_whole_way(tmp_path):
    printed = example("demonstrations.py", "out", cwd=tmp_path)
    assert int(printed.partition("goal in ")[2].split()[0]) >= 18 and (tmp_path / "out/lerobot/meta/info.json").exists()
    with rollbook.open(tmp_path / "out/lab") as db:
        assert all(np.abs(episode["action"][3:]).min() == 1 for episode in db.run("clean"))


def test_a_long_steady_motion_is_no_pause(db):
    state, action = reach(2000)
    [found] = analysis.quality(store(db, "r", [(state, action, np.zeros((2000, 24, 24, 3), "u1"))])).to_pylist()
    assert [found[key] for key in ("active_start", "longest_pause", "frozen_pictures")] == [0, 0, 1999]
