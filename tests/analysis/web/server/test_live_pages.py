"""The live viewer, in a real browser."""

import csv

import numpy as np
import pytest
from pettingzoo.classic.tictactoe import tictactoe
from playwright.sync_api import expect

from rollbook import analysis
from support import Counter, pictures_in, write
from viewing import PIXEL, colours, expect_step, go, listed, probs_at, readout, record, write_returns

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.DataWarning")  # As in `rollbook serve`.


def test_figures_match_the_statistics_and_lead_to_their_episodes(db, visit_live):
    returns = np.random.default_rng(0).normal(50, 20, 45)
    write_returns(db, "one", returns, {"method": "ppo"}, success=[True] * 9 + [False] * 36)
    write_returns(db, "two", [10.0, 30.0], {"method": "ppo"})
    write_returns(db, "odd", [2.0, np.nan, -np.inf])
    page = visit_live()
    [row] = analysis.summary(db.sql("from episodes where run = 'one'")).to_pylist()
    figures = [f"{value:.2f}" for value in (returns.mean(), returns.min(), np.median(returns), returns.max())]
    expect(page.locator(".runs tbody >> nth=0").locator("td.number")).to_have_text(
        ["45", figures[0], f"{row['low']:.2f} to {row['high']:.2f}", *figures[1:], "20%10.9% to 33.82%"]
    )
    assert "token" not in page.url

    bar = page.locator(".runs tbody >> nth=0").locator(".bar").last
    count = int(bar.text_content().split()[1])
    bar.press("Enter")
    expect(listed(page)).to_have_text([str(number) for number in sorted(np.argsort(returns)[-count:])])
    page.go_back()
    page.select_option("#group-by", "method")
    expect(page.locator(".runs .link")).to_have_text(['method = "ppo"', "no method"])
    assert page.inner_text(".runs .mean") == f"{(returns.mean() + 20) / 2:.2f}"

    go(page, "page=episodes&in=one&sort=total_reward&order=descending")
    expect(page.locator("#listed")).to_have_text("1 to 20 of 45")
    page.click("#later")
    expect(listed(page)).to_have_text([str(number) for number in np.argsort(-returns)[20:40]])
    for order, expected in (("ascending", ["-inf", "2.00", "NaN"]), ("descending", ["2.00", "-inf", "NaN"])):
        go(page, f"page=episodes&in=odd&sort=total_reward&order={order}")
        expect(listed(page, 5)).to_have_text(expected)
    go(page, "page=episodes&total_reward_from=2&total_reward_to=&in=odd")
    expect(listed(page, 5)).to_have_text(["2.00"])


def test_a_query_leads_to_a_step_and_the_where_box_filters(db, visit_live):
    name = "=1+<b>x</b>"
    record(db, name, seed=1)
    page = visit_live("page=sql")
    page.fill("#query", "select nonsense from steps")
    page.click("#run-query")
    expect(page.locator("#query-error")).to_contain_text('"nonsense" not found')
    page.click("#tables summary:text-is('steps')")
    expect(page.locator("#tables li", has_text="probs")).to_contain_text("FLOAT[]")
    page.fill(
        "#query", "select run, episode, t, -value as v from steps order by entropy_of(probs) desc, 2 desc limit 1"
    )
    page.press("#query", "Control+Enter")
    step = int(np.argmax([-(probs_at(t) * np.log(probs_at(t) + 1e-30)).sum() for t in range(40)]))
    value = str(-np.float32(step) / 3)
    expect(page.locator("#result td")).to_have_text([f"Step {step}", name, "1", str(step), value])
    with page.expect_download() as download:
        page.click("#download")
    assert list(csv.reader(download.value.path().read_text().splitlines()))[1] == [
        f"'{name}",
        "1",
        str(step),
        str(float(np.float32(value))),
    ]
    page.click("#result a")
    expect_step(page, step)
    assert colours(page) == [[step, 0, 2]] and np.float32(readout(page, "probs")).tolist() == probs_at(step).tolist()
    with page.expect_download() as download:
        page.click(".video")
    assert pictures_in(download.value.path())[0] == 41

    page.click("#to-episodes")
    page.fill("[name=where]", "seed = 2 and success is null -- a comment")
    page.press("[name=where]", "Enter")
    expect(listed(page)).to_have_text(["1"])
    page.reload()
    expect(listed(page, 1)).to_have_text([name])
    page.fill("[name=where]", "sed = 2;")
    page.press("[name=where]", "Enter")
    expect(page.locator("#episodes-error")).to_contain_text('"sed" not found')


def test_a_long_episode_loads_only_what_is_shown(db, visit_live):
    steps = np.arange(40_001)
    frames = (
        np.stack([steps % 256, steps // 256, steps % 7], 1).astype(np.uint8)[:, None, None].repeat(4, 1).repeat(4, 2)
    )
    probs = probs_at(steps[:-1])
    run = write(db, lengths=[40_000], frame=lambda _: frames, probs=lambda _: probs, action=lambda n: steps[:n] % 3)
    db.note(run[0], "<i>here</i>", step=31_000)
    page = visit_live("run=run&episode=0&step=20000")
    expect_step(page, 20_000)
    page.click("#time-marks button")
    expect_step(page, 31_000)
    assert colours(page) == [frames[31_000, 0, 0].tolist()] and "<i>here</i>" in page.inner_text(".status")
    assert np.float32(readout(page, "probs")).tolist() == probs[31_000].tolist()
    assert page.inner_text(".readout .chosen dt") == str(31_000 % 3) and readout(page, "return so far") == ["31000"]
    loaded = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
    parts = [url.rpartition("/")[2].rstrip("?").split("-") for url in loaded]
    assert {url.partition("rows=")[2] for url in loaded if "/pictures-" in url} == {"20000", "31000"}
    assert {part[3] for part in parts if part[0] == "tile" and part[2] == "0"} == {"4", "7"}
    page.keyboard.press("+")
    page.wait_for_url("**zoom=24333-13334")
    go(page, "run=run&episode=0&step=39990")
    expect_step(page, 39_990)
    page.click("#play")
    expect_step(page, 40_000)
    assert colours(page) == [frames[-1, 0, 0].tolist()]


def test_two_runs_open_side_by_side_where_they_differ(db, visit_live):
    for name, turn in (("old", 99), ("new", 4)):
        db.record(lambda: Counter(6), lambda seen, turn=turn: int(seen[0] >= turn), name=name, episodes=2, seed=7)
    page = visit_live("page=compare&a=old")
    page.select_option("#run-b", "new")
    expect(page.locator(".pairs tbody tr >> nth=1").locator("td")).to_have_text(["8", "6.00", "6.00", "0.00", "step 4"])
    page.click(".pairs tbody tr >> nth=1")
    expect_step(page, 4)
    assert page.url.endswith("#run=old&episode=1&run2=new&episode2=1&step=4")
    assert [readout(page, "action", pane) for pane in (0, 1)] == [["0"], ["1"]]

    db.branch(db.run("old")[1], 3, "random", env=lambda: Counter(6), name="fork")
    go(page, "run=fork&episode=0")
    page.get_by_title("Step 3: the branch leaves its parent").click()
    expect_step(page, 3)
    page.get_by_text("old · episode 1 · step 3").click()
    page.wait_for_url("**#run=old&episode=1&step=3")
    expect(page.locator(".branched")).to_have_count(0)


def test_agents_have_their_own_intervals_and_values(db, visit_live):
    run = db.record(tictactoe.env, "random", name="game", episodes=5, seed=0)
    page = visit_live()
    # The returns are -1 and 1 and their sums are 0, so none of them is a rate.
    rows = analysis.summary(db.sql("from agent_episodes"), by="agent").to_pylist()
    intervals = page.locator(".runs td.interval")
    expect(intervals).to_have_count(3)
    expect(intervals.first).to_have_text("\N{EN DASH}")
    shown = [[float(end) for end in text.split(" to ")] for text in intervals.all_inner_texts()[1:]]
    np.testing.assert_allclose(shown, [[row["low"], row["high"]] for row in rows], atol=0.005)
    go(page, "run=game&episode=0&agent=player_2&step=3")
    expect_step(page, 3)
    assert readout(page, "action") == [str(run[0].agent("player_2")["action"][1])]


def test_every_camera_shows_its_own_step_while_playback_skips(db, visit_live):
    shades = np.broadcast_to(np.arange(101, dtype=np.uint8)[:, None, None, None], (101, 40, 40, 3))
    write(db, lengths=[100], observation=lambda _: {"front": shades, "wrist": shades + 100})
    page = visit_live("run=run&episode=0&step=1")
    expect_step(page, 1)
    assert page.inner_text(".notes") == ""  # It has cameras, and no seed to replay it from.
    page.select_option("#speed", "4")
    seen = page.evaluate(f"""() => new Promise(resolve => {{
      const seen = [], root = byId("player");
      new MutationObserver(() => {{
        seen.push([Number(root.dataset.step), ...[...root.querySelectorAll(".view canvas")].flatMap({PIXEL})]);
        if (root.dataset.step === "100") resolve(seen);
      }}).observe(root, {{ attributeFilter: ["data-step"] }});
      player.play(true);
    }})""")
    assert len(seen) > 2 and seen == [[step] * 4 + [step + 100] * 3 for step, *_ in seen]
    page.wait_for_url("**step=100&speed=4")
    # After each of six seconds, of which the clock waited this much for pictures.
    strides = "(pace = new Pace(), [0, 0.04, 0.5, 0.5, 0.5, 0.5].map(wait => (pace.count(1, wait), pace.stride(50))))"
    assert page.evaluate(strides) == [1, 1, 2, 4, 8, 10]


def test_changes_appear_without_a_reload(db, visit_live):
    run = db.record(Counter, "random", name="growing", seed=0, episodes=4, part=(0, 2))
    page = visit_live("sort=episode&order=descending")
    expect(listed(page)).to_have_text(["2", "0"])
    page.fill("[name=where]", "half typed")
    db.record(Counter, "random", name="growing", seed=0, episodes=4, resume=True)
    expect(listed(page)).to_have_text(["3", "2", "1", "0"])
    expect(page.locator(".runs .count")).to_have_text("4")
    expect(page.locator("[name=where]")).to_be_focused()
    expect(page.locator("[name=where]")).to_have_value("half typed")

    go(page, "run=growing&episode=1&step=2")
    expect_step(page, 2)
    db.render([run[1]], Counter)
    db.compact()
    expect(page.locator(".shown")).to_have_text("step 2")
    assert colours(page) == [[140] * 3]
    db.delete(run)
    expect(page.locator("#unavailable")).to_contain_text("There is no run 'growing'")
