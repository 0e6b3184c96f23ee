"""Values that are easy to show wrongly. The report and the live viewer share the code that shows them."""

import base64
import itertools
import re
import shlex
import shutil
import zlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv
from playwright.sync_api import expect

import rollbook
from browser import IS_FIREFOX
from rollbook import analysis
from rollbook.analysis.web.episode_table import episode_table
from rollbook.cli import app
from support import Counter, write
from viewing import axis_labels, colours, expect_step, go, listed, plotted, readout, record, settle, write_returns

LOWEST, HIGHEST = [0, 0, 127], [127, 0, 0]  # The ends of the JET colour map.


def test_a_step_can_be_typed_and_tab_leaves_its_box(db, visit):
    record(db, episodes=1, seed=1)
    page = visit("run=paint&episode=0")
    expect_step(page, 0)
    page.press("#step", "Control+a")
    page.keyboard.type("27")
    page.keyboard.press("Tab")
    expect_step(page, 27)
    expect(page.locator("#scrubber")).to_be_focused()


class Knockout(AECEnv):
    """Three agents take turns for nine moves, but b is out with its first. All see the number of moves so far."""

    metadata, possible_agents, render_mode = {"render_modes": ["rgb_array"]}, ("a", "b", "c"), "rgb_array"

    def observation_space(self, agent):
        return spaces.Discrete(10)

    action_space = observation_space

    def reset(self, seed=None, options=None):
        self.t, self.agents, self.agent_selection, self._skip_agent_selection = 0, ["a", "b", "c"], "a", None
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys(self.agents, 0) for _ in range(4)
        )
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return self.t

    def step(self, action):
        if self.terminations[self.agent_selection]:
            return self._was_dead_step(action)
        self.t += 1
        self.terminations = {agent: self.t == 9 or (agent == "b" and self.t == 2) for agent in self.agents}
        self.agent_selection = "abcacacaca"[self.t]
        self._deads_step_first()

    def render(self):
        return np.full((8, 8, 3), self.t, np.uint8)

    def close(self):
        pass


def test_the_last_values_of_an_agent_that_leaves_are_beside_their_picture(db, visit):
    db.record(Knockout, "random", name="game", frames=True)
    page = visit()
    for agent, step, observed in (("b", 2, "2"), ("b", 9, "\N{EN DASH}"), ("c", 9, "9"), ("a", 9, "9"), ("a", 3, "3")):
        go(page, f"run=game&episode=0&agent={agent}&step={step}")
        expect(page.locator(".agent select")).to_have_value(agent)
        expect_step(page, step)
        expect(page.locator('[data-column="observation"] .glance')).to_have_text(observed)
        assert colours(page) == [[step] * 3]


def test_heads_planes_faint_masks_and_grey_observations(db, visit):
    heads = np.zeros((3, 8, 7, 7), np.float32)
    heads[:, 5] = 0.004
    write(db, "heads", observation=lambda n: np.full((n + 1, 28, 28), 77, np.uint8), attention=lambda n: heads)
    stack = np.broadcast_to((10 * (np.arange(4)[:, None] + np.arange(4)))[..., None, None], (4, 4, 40, 40))
    masks = np.zeros((3, 4, 40, 40))
    masks[:, 1] = 0.008
    write(db, "stack", observation=lambda n: stack.astype(np.uint8), mask=lambda n: masks)
    write(db, "over", observation=lambda n: np.zeros((n + 1, 40, 40, 3), np.uint8), mask=lambda n: heads)

    page = visit("run=heads&episode=0&step=1")
    expect_step(page, 1)
    picker = page.locator(".view select").first
    expect(picker.locator("option")).to_have_text(["mean of 8 heads", *(f"head {head}" for head in range(8))])
    expect(page.locator(".scale span").nth(1)).to_have_text("0.004")
    picker.select_option(label="head 5")
    page.wait_for_url("**pick.attention=head+5")
    page.reload()
    expect_step(page, 1)
    assert colours(page) == [HIGHEST, [77] * 3]
    assert page.locator(".view canvas").first.evaluate("canvas => [canvas.width, canvas.height]") == [7 * 68] * 2

    def shown(address, step, opacity):
        go(page, f"{address}&episode=0")
        expect_step(page, 0)
        page.locator(".opacity input").fill(opacity)
        page.locator("#scrubber").fill(str(step))
        expect_step(page, step)
        return colours(page)[0]

    pick = "pick.mask over observation="
    assert shown("run=stack", 2, "0") == [50] * 3  # The newest plane comes first.
    assert shown(f"run=stack&{pick}plane 1", 2, "0") == [30] * 3
    assert shown(f"run=stack&{pick}plane 1", 1, "1") == HIGHEST
    assert page.inner_text(".scale span >> nth=1") == "0.008"
    assert shown(f"run=stack&{pick}plane 0", 1, "1") == LOWEST
    assert shown(f"run=over&{pick}head 5", 1, "1") == HIGHEST


def test_labels_marks_and_long_text(db, visit):
    steps = 20_000
    reward, value = np.zeros(steps), np.linspace(0.2, 0.8, steps)
    reward[12_345], value[77], value[19_000] = 1, np.nan, np.inf
    signed = np.tile(np.linspace(-0.5, 0.25, 12), (steps, 1))
    thought = ["x" * 1999 + "!", *["."] * (steps - 1)]
    columns = {"reward": reward, "value": value, "signed": signed, "thought": thought}
    write(db, lengths=[steps], **{name: lambda _, rows=rows: rows for name, rows in columns.items()})
    page = visit("run=run&episode=0")
    expect_step(page, 0)
    assert readout(page, "thought") == thought[:1]
    expect(page.locator('[data-column="signed"] .colour-bar span')).to_have_text(["0.25", "-0.5"])
    for column, title, step, text in (
        ("reward", "a rare value", 12_345, "1"),
        ("value", "NaN", 77, "NaN"),
        ("value", "inf", 19_000, "inf"),
    ):
        page.locator(f'[data-column="{column}"]').get_by_title(f"{title} at step {step:,}").click()
        expect_step(page, step)
        assert readout(page, column) == [text]
    assert max(filter(None, plotted(page, "reward")[0])) == pytest.approx(1)  # The summary keeps the spike.
    assert axis_labels(page, "value") == ["0.2", "0.4", "0.6", "0.8"]
    assert page.evaluate("[0.25, -0.75, 1000.125, 0.0000125].map(tick => tickText(tick))") == [
        "0.25",
        "-0.75",
        "1,000.125",
        "1.25e-5",
    ]


def test_means_have_enough_digits_and_deletions_are_disclosed(db, visit):
    write_returns(db, "near", [1.0] * 249 + [0.0])
    write_returns(db, "a", [500.0001, 500.0003])
    write_returns(db, "b", [500.0003, 500.0005])
    db.delete(write_returns(db, "pruned", [5.0, 6.0, -90.0])[2:])
    page = visit(episodes=[])
    expect(page.locator(".runs .mean")).to_have_text(["0.996", "500.0002", "500.0004", "5.50"])
    assert "deleted from run 'pruned' (1)." in page.inner_text("#remarks")


def test_no_return_is_told_from_nan(db, visit):
    write_returns(db, "mixed", [1.5, None, 4.5])
    write_returns(db, "nan", [np.nan, 2.0])
    write_returns(db, "none", [None])
    page, dash = visit(), "\N{EN DASH}"
    expect(page.locator(".runs .mean")).to_have_text(["3.00", "NaN", dash])
    expect(page.locator(".runs .count")).to_have_text(["3", "2", "1"])
    remarks = page.inner_text("#remarks")
    assert "in 1 of the 2 values for run 'nan'" in remarks and "run 'mixed'; run 'none' have no rewards" in remarks
    expect(listed(page, 5)).to_have_text(["1.50", dash, "4.50", "NaN", "2.00", dash])
    page.click(".episodes a >> nth=-1")
    expect_step(page, 0)
    assert page.inner_text(".metadata b") == dash


def test_a_wrapped_loop_is_told_of_its_interrupted_episodes_and_offered_no_replay(db, visit):
    envs = db.wrap(gym.make_vec("CartPole-v1", 4, "vector_entry_point"), name="loop")
    envs.reset(seed=0)
    for _ in range(15):
        envs.step(np.ones(4, int))
    envs.close()
    page = visit()
    expect(page.locator("#method")).to_contain_text("interrupted episodes (4) are left out")
    page.click(".gallery a")
    expect(page.locator(".notes")).to_have_text(re.compile("cannot be replayed for them, since its seed is not known"))


def test_nan_does_not_push_the_best_returns_out_of_a_table_that_is_cut(db, monkeypatch):
    monkeypatch.setattr("rollbook.analysis.web.episode_table._MAX_ROWS", 8)
    write_returns(db, "run", [np.nan] * 10 + list(range(10)))
    packed = episode_table(db._sql_engine(), db._catalog.all(), [])["columns"]["episode"]["packed"]
    assert list(zlib.decompress(base64.b64decode(packed))[:8]) == [0, 1, 2, 3, 10, 11, 18, 19]  # The lowest bytes.


class Broken(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.nan, *rest


@pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
def test_a_curve_marks_incomplete_and_nan_checkpoints(db, visit, tmp_path):
    for step, env, options in ((1, Counter, {}), (2, Counter, {"part": (0, 2)}), (3, Broken, {}), (4, Counter, {})):
        (tmp_path / f"{step}.pt").write_text("weights")
        db.sweep(env, lambda path: "random", [tmp_path / f"{step}.pt"], name="curve", episodes=4, seed=0, **options)
    page = visit(episodes=[])
    expect(page.locator(".point")).to_have_count(4)
    assert page.text_content(".point.hollow title").startswith("curve/2: 3.00")
    assert page.text_content(".point:has(.no-mean) title").startswith("curve/3: NaN")
    page.click(".point.hollow circle")
    expect(listed(page, 1)).to_have_text(["curve/2"] * 2)


def test_long_names_can_be_read_on_a_phone(db, visit):
    names = [f"ppo_lunar_lander_learning_rate_0.0003_entropy_0.01_seed_{seed:02}" for seed in range(40)]
    for name in names:
        write_returns(db, name, [-1234.5, 2345.6])
    page = visit(episodes=[db.run(names[0])[0]])
    page.set_viewport_size({"width": 360, "height": 740})
    expect(page.locator(".runs .link")).to_have_text(names)
    cut = "cells => cells.filter(cell => cell.scrollWidth > cell.clientWidth).map(cell => cell.textContent)"
    assert page.locator("html, .runs :is(th, td), .episodes td, .gallery strong, summary").evaluate_all(cut) == []


def test_a_table_that_is_cut_says_so_and_back_keeps_its_state(db, visit, monkeypatch):
    monkeypatch.setattr("rollbook.analysis.web.episode_table._MAX_ROWS", 55)
    write_returns(db, "large", np.arange(100.0))
    write_returns(db, "small", [3.0, np.nan, 1.0, 2.0, 4.0])
    page = visit()
    page.fill("[name=total_reward_from]", "50")
    expect(page.locator("#listed")).to_contain_text("of at least 25. This is partial: 49 episodes")
    page.fill("[name=total_reward_from]", "")
    page.select_option("[name=in]", "small")
    page.click('th[data-field="total_reward"]')
    expect(listed(page)).to_have_text(list("23041"))
    page.click('th[data-field="total_reward"]')
    expect(listed(page)).to_have_text(list("40321"))
    assert page.inner_text(".episodes code") == "rollbook report lab --run small --episode 0 -o episode0"
    page.click(".episodes a")
    expect_step(page, 0)
    for move in (page.go_back, page.reload):
        move()
        expect(page.locator("#listed")).to_have_text("1 to 5 of 5")
        expect(listed(page)).to_have_text(list("40321"))
    go(page, "run=small&episode=0")
    expect(page.locator("#unavailable")).to_contain_text("rollbook report lab --run small --episode 0")


def test_the_page_alone_says_that_it_needs_its_folder(db, browser, tmp_path):
    write(db)
    shutil.copy(analysis.report(db, tmp_path / "report"), tmp_path)
    with browser.new_page() as page:
        page.goto((tmp_path / "index.html").as_uri())
        assert page.inner_text("body").startswith("This report needs its folder, report_files, beside this page")


def test_a_layout_that_no_picture_uses_is_warned_of(db, tmp_path):
    write(db)
    with pytest.warns(rollbook.DataWarning, match="has no effect"):
        analysis.report(db, tmp_path / "flat", layout="chw")
    write(db, "images", observation=lambda n: np.zeros((n + 1, 3, 8, 8), np.uint8))
    analysis.report(db, tmp_path / "images", layout="chw")


def ink(page, column):
    """How many pixels of a chart have the first line's colour."""
    count = """canvas => {
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
      return data.filter((red, at) => at % 4 === 0 && data[at + 2] - red > 120 && data[at + 3] > 200).length;
    }"""
    settle(page)
    return page.locator(f'[data-column="{column}"] .uplot canvas').evaluate(count)


def test_flat_sparse_and_zoomed_charts(db, visit):
    steps = 20_000
    rare = [{"f": t / 7, "i": t, "b": t % 2000 == 0} if t % 1000 == 0 else {} for t in range(steps)]
    flat = np.where(np.arange(steps) % 2, 1.0, 0.9999999999999999)
    write(db, lengths=[steps], info=lambda _: rare, flat=lambda _: flat, value=np.arange)
    write_returns(db, "near", [1.0, 0.9999999999999999])
    page = visit("run=run&episode=0&expand=info.f&expand=info.i&expand=info.b")
    for zoom in ("", "0-3500"):
        page.evaluate("zoom => changeFields({ zoom })", zoom)
        assert all(ink(page, f"info.{name}") > (24 if zoom else 120) for name in "fib")
        assert axis_labels(page, "flat") == ["0.9", "0.95", "1", "1.05", "1.1"] and ink(page, "flat") > 500
    go(page, "run=run&episode=0&step=10000&zoom=9990-30")
    assert axis_labels(page, "value") == ["9,990", "10,000", "10,010", "10,020"]
    page.click("#to-overview")
    expect(page.locator(".runs .bar").last).to_be_visible()


def test_absent_pictures_masks_of_other_fields_and_codes(db, either):
    camera = np.full((5, 40, 40, 3), 0.5, np.float32)
    camera[2] = np.nan
    mask = {"camera": np.ones((4, 40, 40)), "joints": np.ones((4, 4, 3))}
    mask["camera"][1] = np.nan
    wrist = [{"wrist": np.full((40, 40, 3), 200, np.uint8)} if t % 2 else {} for t in range(4)]
    observation = {"camera": camera, "joints": np.zeros((5, 4, 3))}
    write(db, lengths=[4], observation=lambda _: observation, mask=lambda _: mask, info=lambda _: wrist)
    write(db, "grid", observation=lambda n: np.tile(np.uint8([10, 5, 0]), (n + 1, 7, 7, 1)))
    page = either("run=run&episode=0")
    titles = ["mask.camera over observation.camera", "mask.joints", "info.wrist"]
    expect(page.locator(".view strong")).to_have_text(titles)
    none = "No picture at this step"
    for step, absences in enumerate((["", "", none], ["", "", ""], [none, "", none])):
        expect_step(page, step)
        expect(page.locator(".absence")).to_have_text(absences)
        if step == 1:
            assert colours(page)[::2] == [[128] * 3, [200] * 3] and "has no mask" in page.inner_text(".shown")
        shown = colours(page)
        page.keyboard.press("ArrowRight")
    assert shown[::2] == [[0, 0, 0]] * 2
    go(page, "run=grid&episode=0")
    settle(page)
    expect(page.locator(".losses")).to_have_text("brightened: white is 10")
    assert colours(page) == [[255, 128, 0]]


def test_notes_that_are_close_can_each_be_reached_and_the_scrubber_holds_its_step(db, visit):
    parent = db.record(Counter(1000), lambda _: 0, name="old")[0]
    episode = db.branch(parent, 700, lambda _: 1, env=Counter(1000), name="fork")[0]
    for step in (400, 403, 405, 700):
        db.note(episode, f"at {step}", step=step)
    page = visit("run=fork&episode=0")
    for mark, step in ((0, 400), (0, 403), (0, 405), (0, 400), (1, 700)):
        page.locator("#time-marks button").nth(mark).click()
        expect(page.locator(".status")).to_have_text(f"Step {step}at {step}")
    assert page.get_attribute(".branched", "title") == "Step 700: at 700\nStep 700: the branch leaves its parent"
    page.click("#play")
    page.hover("#scrubber")
    page.mouse.down()
    expect(page.locator("#play")).to_have_attribute("aria-pressed", "false")
    page.mouse.up()


def test_the_command_to_render_is_offered_only_where_it_works(db, visit_live, tmp_path):
    plain = db.record("CartPole-v1", "random", name="plain", seed=0)
    db.record(Knockout, "random", name="game", seed=0)
    db.record(lambda: gym.wrappers.NormalizeObservation(gym.make("CartPole-v1")), "random", name="wrapped", seed=0)
    db.export(tmp_path / "cart-v0", format="minari", where="run = 'plain'")
    db.import_(tmp_path / "cart-v0", name="imported")
    page = visit_live()
    own = "This episode has no frames. To add them, give db.render its environment."
    for name, text in (("game", own), ("imported", ""), ("wrapped", own), ("plain", re.compile("rollbook render"))):
        go(page, f"run={name}&episode=0")
        settle(page)
        expect(page.locator(".notes")).to_have_text(text)
    assert not app(shlex.split(page.inner_text(".notes code"))[1:], standalone_mode=False)
    assert "frame" in plain[0]


@pytest.mark.filterwarnings("ignore::rollbook.DataWarning")
def test_the_overview_sorts_and_can_be_read_on_a_phone(db, either):
    for name, returns in (("b10", [420_956.0, 380_000.5, 9.0]), ("b9", [-420_956.0, 3.0]), ("a", [None])):
        write_returns(db, name, returns)
    for sweep, step in (("x", 1), ("x", 2), ("y", 1), ("y", 2)):
        db.record(Counter, "random", name=f"{sweep}/{step}", sweep=sweep, checkpoint_step=step, episodes=2)
    page = either()
    table = page.locator(".runs").first
    for column, names in (("Mean", "b9 b10 a"), ("Mean", "b10 b9 a"), ("Run", "a b9 b10")):
        table.get_by_role("button", name=column).click()
        expect(table.locator(".link")).to_have_text(names.split())

    page.set_viewport_size({"width": 360, "height": 740})
    cells = table.locator("tbody >> nth=2").locator("td.number")
    boxes = [cell.bounding_box() for cell in cells.all()]
    assert len(boxes) == 6 and all(0 <= box["x"] <= 360 - box["width"] for box in boxes)
    assert all(b["x"] >= a["x"] + a["width"] + 8 or b["y"] > a["y"] for a, b in itertools.pairwise(boxes))
    expect(cells.last.locator("a")).to_have_text("420,956.00")
    expect(page.locator(".episodes th:visible")).to_have_count(8)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    # The two sweeps have the same returns.
    radii = [float(circle.get_attribute("r")) for circle in page.locator(".point circle").all()]
    assert radii[0] > radii[2] + 2
    page.locator(".point").first.focus()
    page.keyboard.press("ArrowRight")
    expect(page.locator(".curves .reading")).to_have_text(
        re.compile(r"x/2: 3.00 .*y/2: 3.00 .*List the episodes", re.S)
    )
    if not IS_FIREFOX:  # Its touches cannot be emulated.
        page.locator(".point circle").nth(2).tap()
        expect(page.locator(".curves .reading")).to_contain_text("y/1: 3.00")
        page.locator(".curves .reading a").tap()
        expect(listed(page, 1)).to_have_text(["y/1"] * 2)
