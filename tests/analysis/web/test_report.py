"""The report, in a real browser."""

import numpy as np
import pytest
from playwright.sync_api import expect

import rollbook
from reference_envs import Together
from rollbook import analysis
from support import Counter, write
from viewing import PIXEL, colours, enter, expect_step, probs_at, readout, record


def test_seeking_to_a_step_shows_its_frame_and_its_values(db, visit):
    record(db)
    page = visit("run=paint&episode=0&step=1234")
    for step in (1234, 0, 2499, 2047, 2048, 1, 777):
        if step != 1234:
            enter(page, "#step", step)
        expect_step(page, step)
        assert colours(page) == [[step % 256, step // 256, 0]]
        assert np.float32(readout(page, "probs")).tolist() == probs_at(step).tolist()
        assert np.float32(readout(page, "value")) == np.float32(step) / 3
        assert page.inner_text('[data-column="probs"] .readout .chosen dt') == ["left", "stay", "right"][step % 3]
    page.keyboard.press("End")
    expect_step(page, 2500)
    assert colours(page) == [[2500 % 256, 2500 // 256, 0]] and readout(page, "probs") == ["\N{EN DASH}"] * 3


def test_keys_clicks_drags_playback_and_the_url(db, visit):
    record(db, max_steps=60)
    page = visit()
    page.locator(".gallery a", has_text="episode 1").press("Enter")
    expect_step(page, 0)
    for key, step in (("ArrowRight", 1), ("Shift+ArrowRight", 11), ("ArrowLeft", 10)):
        page.keyboard.press(key)
        expect_step(page, step)
    for column, start, stop in (("probs", 5, 30), ("reward", 39, 2)):
        box = page.locator(f'[data-column="{column}"] .track').bounding_box()
        for step, button in ((start, page.mouse.down), (stop, page.mouse.up)):
            page.mouse.move(box["x"] + box["width"] * (step + 0.5) / 41, box["y"] + 5)
            button()
            expect_step(page, step)
    page.wait_for_url("**#run=paint&episode=1&step=2")
    page.reload()
    expect_step(page, 2)
    page.select_option("#speed", "16")
    page.keyboard.press("Space")
    expect_step(page, 40)
    assert colours(page) == [[40, 0, 1]]
    page.go_back()
    expect(page.locator("#overview")).to_be_visible()


def test_the_player_never_overwrites_the_url_of_another_page(db, visit):
    record(db, max_steps=60)
    page = visit("run=paint&episode=0&step=3")
    expect_step(page, 3)
    page.evaluate("history.pushState(null, '', '#elsewhere')")  # As after Back, before its event has come.
    page.keyboard.press("ArrowRight")
    expect_step(page, 4)
    page.wait_for_function("() => !writeTimer")
    assert page.evaluate("location.hash") == "#elsewhere"


def test_two_episodes_share_the_cursor(db, visit):
    record(db, max_steps=60)
    page = visit("run=paint&episode=0&step=33")
    expect_step(page, 33)
    page.select_option("#compare", index=2)
    expect(page.locator(".pane")).to_have_count(2)
    page.keyboard.press("Tab")
    page.click("#forward")
    expect_step(page, 34)
    assert colours(page) == [[34, 0, 0], [34, 0, 1]] and readout(page, "probs", 0) == readout(page, "probs", 1)
    page.keyboard.press("End")
    expect_step(page, 60)
    assert "ended at step 40" in page.locator(".pane").nth(1).inner_text()


def test_the_mask_has_an_opacity_slider_and_the_address_keeps_the_settings(db, visit):
    images = {"observation": lambda n: np.full((n + 1, 40, 40, 3), 90, np.uint8), "mask": lambda n: np.ones((n, 4, 4))}
    write(db, **images)
    page = visit("run=run&episode=0")
    expect_step(page, 0)
    for opacity, plain in (("0", True), ("1", False)):
        page.locator(".opacity input").fill(opacity)
        page.wait_for_function(f"() => (({PIXEL})(document.querySelector('.view canvas'))[1] == 90) == {int(plain)}")
    assert colours(page)[0] == [127, 0, 0]  # The top of the JET colour map.

    page.select_option("#speed", "0.25")
    page.click('[data-column="reward"] summary')
    page.wait_for_url("**step=0&opacity=1&speed=0.25&collapse=reward")
    page.reload()
    expect_step(page, 0)
    assert colours(page)[0] == [127, 0, 0] and page.input_value("#speed") == "0.25"
    expect(page.locator('[data-column="reward"] .plot')).to_be_hidden()


def test_each_agent_has_its_own_values_and_no_frames_are_needed(db, visit):
    run = db.record(Together, "random", episodes=8, seed=0, name="team")
    episode = next(one for one in run if "c" in one.agents and len(one.agent("c")))
    page = visit(f"run=team&episode={episode.index}&step=3", episodes=episode)
    expect_step(page, 3)
    page.select_option(".agent select", "c")
    page.wait_for_url("**agent=c**")
    expect(page.locator('[data-column="reward"] dd')).to_have_text(repr(float(episode.agent("c")["reward"][0])))
    page.click("#back")
    expect(page.locator(".status")).to_contain_text("c did not act")
    assert colours(page) == []


def test_html_in_names_tags_and_labels_is_escaped(db, visit):
    name = "</script><b>x"
    record(db, name, episodes=1, seed=1, tags={name: name}, labels={"probs": [name, "<img src=x>", "&amp;"]})
    page = visit()
    expect(page.locator(".episodes td").first).to_have_text(name)
    assert page.inner_text(".runs .link") == name and name in page.inner_text("#provenance dl")
    page.click(".gallery a")
    expect_step(page, 0)
    expect(page.locator('[data-column="probs"] dt')).to_have_text([name, "<img src=x>", "&amp;"])
    assert page.locator("b", has_text="x").count() == 0


def test_the_overview_of_100_000_episodes_sorts_and_filters(db, visit):
    returns = np.random.default_rng(0).permutation(100_000)
    with db.writer("many") as writer:
        rewards, zeros = returns.reshape(100, 1000), np.zeros((100, 1000), int)
        ended = {"terminated": rewards % 2 == 1, "truncated": rewards % 2 == 0}
        writer.add_rollout(zeros, zeros, rewards, final_observation=zeros, **ended)
    page = visit()
    expect(page.locator("#listed")).to_have_text("1 to 20 of 100,000")
    assert "49,999.50" in page.inner_text(".runs tbody") and "3 of 100,000" in page.inner_text("#players .hint")
    page.click('th[data-field="total_reward"]')
    page.select_option("[name=ending]", "terminated")
    page.fill("[name=total_reward_from]", "99990")
    expect(page.locator("#listed")).to_have_text("1 to 5 of 5")
    numbers = page.locator(".episodes td:nth-child(2)").all_inner_texts()
    assert numbers == [str(np.flatnonzero(returns == total)[0]) for total in range(99_991, 100_000, 2)]
    page.click(".episodes a")
    expect(page.locator('[data-column="reward"] dd')).to_have_text("99999")


def test_an_episode_of_100_000_steps_says_what_is_left_out(db, visit, monkeypatch):
    monkeypatch.setattr("rollbook.analysis.web.player_files._MAX_IMAGE_STEPS", 200)
    steps = np.arange(100_001)
    frames = np.broadcast_to((steps % 251).astype(np.uint8)[:, None, None, None], (len(steps), 4, 4, 3))
    write(db, lengths=[100_000], frame=lambda _: frames, probs=lambda _: probs_at(steps[:-1]))
    page = visit("run=run&episode=0&step=99950")
    expect_step(page, 99_950)
    assert colours(page) == [[99_950 % 251] * 3] and "steps 100 to 99,900 are left out" in page.inner_text(".notes")
    page.locator("#scrubber").fill("54321")
    expect_step(page, 54_321)
    assert np.float32(readout(page, "probs")).tolist() == probs_at(54_321).tolist()
    assert "left out" in page.inner_text(".absence")


def test_sweeps_incomplete_runs_and_odd_returns(db, visit, tmp_path):
    for step in (1, 20):
        (tmp_path / f"{step}.pt").write_text("weights")
    db.sweep(Counter, lambda path: "random", str(tmp_path / "{step}.pt"), name="curve", episodes=2)
    db.record(Counter, "random", name="half", seed=0, episodes=2, part=(0, 2))
    write(db, "broken", lengths=[1, 2], reward=lambda n: [np.nan, np.inf][n - 1] * np.ones(n))
    with pytest.warns(rollbook.DataWarning):
        page = visit()
    assert "'half' is incomplete" in page.inner_text("#notices")
    assert "return is NaN" in page.inner_text(".gallery") and page.locator("#runs figure svg").count()
    page.click("#theme")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")


def test_only_an_earlier_report_is_ever_replaced(db, tmp_path):
    write(db)
    page = analysis.report(db, tmp_path / "site")
    (tmp_path / "site" / "notes.txt").write_text("mine")
    with pytest.raises(rollbook.Error, match="overwrite"):
        analysis.report(db, tmp_path / "site")
    assert analysis.report(db, tmp_path / "site", overwrite=True) == page
    assert sorted(path.name for path in page.parent.iterdir()) == ["index.html", "notes.txt", "report_files"]
