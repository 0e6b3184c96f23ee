"""The viewer's figures and remarks are those of the commands."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from playwright.sync_api import expect

import rollbook
from rollbook import analysis
from support import Counter
from viewing import go, listed, serving, signed_in, write_returns

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.DataWarning")  # As in `rollbook serve`.


@pytest.fixture
def ask(db, tmp_path, monkeypatch):
    """Requests a route of the viewer."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_returns(db, "first", [1.0])
    with serving(db.path) as address:
        db.delete(db.run("first"))
        client = signed_in(address)
        yield lambda route, **fields: client.get(f"api/{route}", params=fields).json()


def warnings_of(function, *arguments, **options):
    with warnings.catch_warnings(record=True, action="always", category=rollbook.DataWarning) as caught:
        function(*arguments, **options)
    return [str(one.message) for one in caught if one.category is rollbook.DataWarning]


class Scoring(Counter):
    """Its one step's reward is the score, and a tenth of the seed."""

    def __init__(self, score):
        super().__init__(1)
        self.score = score

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.score + self.last_seed / 10, *rest


def train(db, method, seed, steps, rate=1.0):
    """A sweep whose mean return is `rate` for every 1,000 steps, and its seed, and 0.05."""
    name = f"{method}{seed}"
    for step in steps:
        options = {"sweep": name, "checkpoint_step": step, "tags": {"method": method}, "episodes": 2, "seed": 0}
        db.record(Scoring(rate * step / 1000 + seed), "random", name=f"{name}/{step}", **options)


def drawn(figure):
    return [line.get_xydata() for line in figure.axes[0].lines if line.get_linestyle() != "None"]


@pytest.mark.parametrize("offset", [0, 130], ids=["shared steps", "steps of their own"])
def test_curves_are_those_that_plot_draws(db, ask, offset):
    for method in "ab":
        for seed in range(3):
            train(db, method, seed, range(seed * offset, 4000, 1000), rate=1 + (method == "b"))
    rows = db.sql("from episodes")
    for tag, options in (("", {}), ("method", {"by": "tags.method", "unit": "sweep"})):
        [section] = ask("overview", by=tag)["sections"]
        lines = [line["points"] for line in section["curves"]["lines"]]
        figure = analysis.learning_curve(rows, **options)
        for points, expected in zip(lines, drawn(figure), strict=True):
            np.testing.assert_allclose([(point["step"], point["mean"]) for point in points], expected)
    band = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]
    assert {point[end] for point in lines[0] for end in ("low", "high")} == set(band)
    assert ("grid of 4 bins" in section["curves"]["caption"]) == bool(offset)
    for point in lines[0]:  # Each is a mean over the three seeds, and none is a single seed's.
        assert point["n"] == 3 and point["mean"] == pytest.approx(point["step"] / 1000 + 1.05, abs=0.2)
    assert sorted(run for point in lines[0] for run in point["runs"]) == sorted(run.name for run in db.runs()[:12])


def test_groups_are_compared_at_a_common_step_which_is_named(db, ask):
    for seed, end in enumerate((16_000, 1000, 2000)):
        train(db, "slow", seed, sorted({0, 1000, end}))
        train(db, "fast", seed, (0, 1000, 2000), rate=2)
    fast, slow = ask("overview", by="method")["sections"][0]["rows"]
    assert [row["returns"]["mean"] for row in (fast, slow)] == pytest.approx([3.05, 2.05])
    assert slow["runs"] == ["slow0/1000", "slow1/1000", "slow2/1000"] and "step 1,000:" in slow["remarks"][0]
    train(db, "fast", 3, (900, 5000), rate=2)
    assert "steps 900 to 1,000:" in ask("overview", by="method")["sections"][0]["rows"][0]["remarks"][0]


@pytest.mark.parametrize(
    ("setting", "options"),
    [
        ("max_steps", {"max_steps": 9}),
        ("env_kwargs", {"env_kwargs": {"sutton_barto_reward": True}}),
        ("wrappers", {"env": lambda: gym.wrappers.ClipReward(gym.make("CartPole-v1"), 0, 0.5)}),
        ("reset_options", {"reset_options": {"low": -0.01, "high": 0.01}}),
    ],
)
def test_runs_that_differ_in_their_settings_get_the_commands_remarks(db, ask, setting, options):
    common = {"env": "CartPole-v1", "policy": "random", "episodes": 3, "seed": 0, "tags": {"method": "ppo"}}
    runs = [db.record(**common | own, name=name) for name, own in (("a", {}), ("b", options))]
    write_returns(db, "elsewhere", [1.0, 2.0], {"method": "dqn"})
    said = warnings_of(analysis.summary, db.sql("from episodes"), by="tags.method", unit="run")
    assert any(setting in message for message in said)
    remarks = ask("overview", by="method")["remarks"]
    assert [remark.replace("""group 'method = "ppo"'""", "tags.method 'ppo'") for remark in remarks] == said
    assert ask("overview")["remarks"] == warnings_of(analysis.summary, db.sql("from episodes"))
    remarks = ask("comparison", a="a", b="b")["remarks"]
    assert remarks == warnings_of(analysis.diff, *runs) and setting in remarks[0]


def test_a_sweep_whose_settings_change_gets_the_remark_of_plot(db, ask):
    for step in (1, 2):
        db.record("CartPole-v1", "random", episodes=2, sweep="ppo", checkpoint_step=step, max_steps=step + 4)
    [said] = [text for text in warnings_of(analysis.learning_curve, db.sql("from episodes")) if "max_steps" in text]
    assert any(remark.endswith(said.partition("'ppo'")[2]) for remark in ask("overview")["remarks"])


def test_any_tag_can_group_any_runs(db, ask):
    assert ask("overview", by="x")["sections"] == []
    for number, value in enumerate(([1, 2], {"a": 1, "b": 2}, {"b": 2, "a": 1}, True, [1, 2], "")):
        write_returns(db, f"run{number}", [float(number)] * (number != 3), {'x."y': value})
    rows = ask("overview", by='x."y')["sections"][0]["rows"]
    assert {row["label"]: row["returns"]["mean"] for row in rows} == {
        'x."y = true': None,
        'x."y = ""': 5,
        'x."y = [1, 2]': 2,
        'x."y = {"a": 1, "b": 2}': 1.5,
    }


def test_every_figure_is_that_of_summary_however_large_the_database(db, ask):
    rng = np.random.default_rng(0)
    for number in range(3):
        write_returns(db, f"run{number}", rng.normal(size=9), {"method": "ppo"}, (rng.random(9) < 0.5).tolist())
    with db.writer("many", tags={"method": "dqn"}) as writer:
        zeros, ended = np.zeros((25, 1000), int), np.ones((25, 1000), bool)
        rewards = rng.exponential(size=zeros.shape)
        writer.add_rollout(zeros, zeros, rewards, terminated=ended, truncated=~ended, final_observation=zeros)
    for tag, by, unit in (("", "run", None), ("method", "tags.method", "run")):
        overview = ask("overview", by=tag)
        rows = sorted(overview["sections"][0]["rows"], key=lambda row: row["label"])
        for key, value, query in (("returns", "total_reward", "episodes"), ("success", "success", "outcomes")):
            table = analysis.summary(db.sql(f"from {query}"), value, by=by, unit=unit)
            assert [row[key] for row in rows if row[key]] == table.drop_columns(by).to_pylist()
            assert key == "success" or overview["method"] == table.schema.metadata[b"note"].decode()


def test_a_tag_of_several_types_is_shown_sorted_filtered_and_grouped_by_its_value(db, visit_live):
    for number, ent in enumerate(("auto", 10, 0.5, None, 2, 10.0, "10", "auto")):
        write_returns(db, f"run{number}", [float(number)], {} if ent is None else {"ent": ent})
    page = visit_live("by=ent")
    labels = ["ent = 0.5", "ent = 2", "ent = 10", 'ent = "10"', 'ent = "auto"', "no ent"]
    expect(page.locator(".runs .link")).to_have_text(labels)
    expect(page.locator(".runs .mean")).to_have_text(["2.00", "4.00", "3.00", "6.00", "3.50", "3.00"])
    for where, runs in (("tags.ent.double > 1", "145"), ("tags.ent.varchar = 'auto'", "07")):
        page.fill("[name=where]", where)
        page.press("[name=where]", "Enter")
        expect(listed(page, 1)).to_have_text([f"run{number}" for number in runs])
    for where in ("tags.ent = 'auto'", "tags.ent > 1"):
        go(page, "page=episodes")
        expect(page.locator("#episodes-error")).to_be_hidden()
        page.fill("[name=where]", where)
        page.press("[name=where]", "Enter")
        expect(page.locator("#episodes-error")).to_contain_text("or name a member, as in")
    page.click("#to-sql")
    page.fill("#query", "from (select tags.ent from runs group by all) order by ent.double, ent.varchar")
    page.click("#run-query")
    expect(page.locator("#result td")).to_have_text(["0.5", "2.0", "10.0", "10", "auto", "NULL"])
