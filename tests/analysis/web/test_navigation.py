"""What a page shows follows from its address and the data, whatever came before."""

import re
import threading

import numpy as np
import pytest
from pettingzoo.classic.tictactoe import tictactoe
from playwright.sync_api import expect

import rollbook
from browser import IS_FIREFOX
from reference_envs import Together
from rollbook.analysis.rendering.montage import Montage
from support import Counter, write
from viewing import (
    catch_up,
    colours,
    double_click,
    enter,
    expect_step,
    fields,
    go,
    listed,
    readout,
    record,
    settle,
    write_returns,
)

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.DataWarning")  # As in `rollbook serve`.
WATCHES_DOWNLOADS = pytest.mark.skipif(IS_FIREFOX, reason="Playwright does not hear of Firefox's downloads")


def run_query(page, query):
    page.fill("#query", query)
    page.click("#run-query")
    settle(page)
    expect(page.locator("#query-status")).to_contain_text("row")


def test_picking_a_shorter_run_opens_its_first_episode_and_back_restores_all(db, visit_live):
    record(db, "long", episodes=7, seed=10)
    db.delete(record(db, "short", episodes=4, seed=50)[0])
    page = visit_live("run=long&episode=6&step=5")
    expect_step(page, 5)
    page.select_option(".pane .episode", "short")
    expect_step(page, 0)
    assert colours(page) == [[0, 0, 51]] and page.input_value(".number input") == "1"
    page.go_back()
    expect_step(page, 5)
    assert colours(page) == [[5, 0, 16]] and page.input_value(".pane .episode") == "long"

    enter(page, ".number input", 70)
    expect(page.locator("#unavailable")).to_contain_text("has no episode 70")
    page.go_back()
    expect(page.locator(".number input")).to_have_value("6")
    record(db, "new", episodes=3, seed=14)
    catch_up(page)
    expect(page.locator(".pane .episode option")).to_have_text(["long", "short", "new"])
    page.select_option(".pane .episode", "new")
    expect(page.locator(".number input")).to_have_value("2")  # It has the same seed.


def test_a_parent_is_followed_through_renames_and_is_no_link_once_deleted(db, visit_live):
    parent = db.record(Counter(6), lambda _: 0, name="old", episodes=2)
    db.branch(parent[1], 4, lambda _: 1, env=Counter(6), name="child")
    other = db.record(Counter(9), lambda _: 1, name="other", episodes=2)
    page = visit_live("run=child&episode=0")
    expect(page.locator(".metadata a")).to_have_text("old · episode 1 · step 4")
    db.rename(parent, "moved")
    db.rename(other, "old")
    page.click(".metadata a")  # Before the page has heard of it.
    expect_step(page, 4)
    assert fields(page)["run"] == "moved" and readout(page, "action") == ["0"]
    db.rename(parent, "again")
    db.rename(other, "moved")
    catch_up(page)
    assert fields(page)["run"] == page.input_value(".pane .episode") == "again" and readout(page, "action") == ["0"]
    page.go_back()
    expect(page.locator(".metadata a")).to_have_text("again · episode 1 · step 4")
    db.delete(parent[1])
    catch_up(page)
    assert "again · episode 1" in page.inner_text(".metadata") and not page.locator(".metadata a").count()


def test_replaced_columns_are_shown_and_a_recording_does_not_stop_playback(db, visit_live):
    run = record(db, episodes=4, part=(0, 2))
    db.add_columns(run, lambda episode: {"x": np.full(len(episode), 1)}, name="v")
    page = visit_live("run=paint&episode=0&speed=0.1&expand=derived.v.x")
    assert readout(page, "derived.v.x") == ["1"]
    db.add_columns(run, lambda episode: {"x": np.full(len(episode), 2)}, name="v", overwrite=True)
    catch_up(page)
    assert readout(page, "derived.v.x") == ["2"]
    page.click("#play")
    record(db, episodes=4, resume=True)
    expect(page.locator("#compare option").last).to_contain_text("episode 1 (worst)")
    expect(page.locator("#play")).to_have_attribute("aria-pressed", "true")


def test_a_turn_based_game_follows_whose_turn_it_is(db, either):
    episode = db.record(tictactoe.env, "random", name="game", seed=0)[0]
    page = either("run=game&episode=0")
    for step in range(4):
        expect_step(page, step)
        agent = f"player_{step % 2 + 1}"
        assert readout(page, "action") == [str(episode.agent(agent)["action"][step // 2])]
        assert f"decision of {agent}" in page.inner_text(".status")
        assert page.inner_text(".own") == f"return of {agent} {episode.agent(agent).total_reward:.2f}"
        page.keyboard.press("ArrowRight")
    page.select_option(".agent select", "player_2")
    expect(page.locator(".status")).to_have_text("Step 4player_2 did not act.")


def test_links_open_the_agent_concerned(db, visit_live):
    def policy(turn):
        return lambda observation, context: int(context.agent == "b" and context.t >= turn)

    for name, turn in (("old", 99), ("new", 1)):
        db.record(Together, policy(turn), name=name, episodes=2, seed=3)
    db.branch(db.run("old")[0], 1, "random", env=Together, name="fork")
    page = visit_live("page=compare&a=old&b=new")
    page.click(".pairs a")
    expect_step(page, 1)
    assert [picker.input_value() for picker in page.locator(".agent select").all()] == ["b", "b"]
    assert [readout(page, "action", pane) for pane in (0, 1)] == [["0"], ["1"]]

    go(page, "run=fork&episode=0&agent=b")
    page.click(".metadata a")
    expect(page.locator(".pane .episode")).to_have_value("old")
    expect(page.locator(".agent select")).to_have_value("b")
    go(page, "run=old&episode=0&agent=nobody")
    expect(page.locator(".notes .notice")).to_have_text('This episode has no agent "nobody".')

    page.click("#to-sql")
    expect(page.locator("#examples a")).to_have_count(3)  # No run has `probs`, to find where it was least sure.
    page.get_by_text("The largest penalties").click()
    row = page.locator("#result tbody tr:has(td:text-is('b'))").last
    row.wait_for()
    *_, step, reward = row.locator("td").all_inner_texts()
    row.locator("a").click()
    expect_step(page, step)
    assert page.input_value(".agent select") == "b" and float(readout(page, "reward")[0]) == float(reward)


def test_next_opens_step_0_and_keeps_the_choices(db, visit_live):
    def policy(observation):
        return rollbook.Decision(0, attention=np.arange(3.0)[:, None, None] * np.ones((3, 6, 6)))

    db.record(Together, policy, name="team", episodes=2, seed=3)
    page = visit_live("run=team&episode=0&agent=b&speed=4")
    page.select_option(".view select", label="head 2")
    page.keyboard.press("End")
    expect_step(page, len(db.run("team")[0]))
    page.click(".next")
    expect_step(page, 0)
    expect(page.locator("#player option:checked")).to_contain_text(["4×", "team", "b", "head 2"])  # noqa: RUF001
    assert fields(page)["episode"] == "1" and colours(page) == [[127, 0, 0]]


def test_controls_that_were_changed_while_a_page_loaded_follow_the_address(db, visit_live):
    def policy(observation):
        return rollbook.Decision(0, attention=np.arange(3.0)[:, None, None] * np.ones((3, 6, 6)))

    db.record(Counter(6), policy, name="heads", episodes=3)
    page, held = visit_live("run=heads&episode=0&pick.attention=head+0"), []
    expect_step(page, 0)
    page.route("**/api/site?*", lambda route: held.append(route), times=1)
    with page.expect_request("**/api/site?*"):
        enter(page, ".number input", 2)
    page.select_option(".view select", label="head 2")
    page.go_back()
    settle(page)
    held.pop().abort()
    assert colours(page) == [[0, 0, 127]]
    assert (page.input_value(".number input"), page.input_value(".view select")) == ("0", "head 0")


def test_a_label_that_is_slow_to_save_does_not_skip_an_episode(db, visit_live):
    run = write_returns(db, "one", [1.0, 2.0, 3.0])
    page, held = visit_live("page=episodes", write=True), []
    page.click("#start-review")
    expect_step(page, 0)
    page.route("**/annotation?*", lambda route: held.append(route), times=1)
    page.keyboard.press("1")
    page.click(".next")
    settle(page)
    held.pop().continue_()
    expect(page.locator("#saved")).to_contain_text("episode 0 of one")
    assert fields(page)["episode"] == "1" and [bool(episode.annotations) for episode in run] == [True, False, False]


def test_the_same_seed_is_found_among_many_runs(db, visit_live):
    runs = [write_returns(db, f"r{at}", [1.0, 2.0]) for at in range(33)]
    page = visit_live("run=r32&episode=1")
    expect(page.locator("#compare option", has_text="same seed")).to_have_count(32)
    page.select_option(".pane .episode", "r0")
    settle(page)
    assert (fields(page)["run"], fields(page)["episode"]) == ("r0", "1")
    go(page, f"page=compare&a={runs[0].id}&b=r1")
    expect(page.locator(".pairs tbody tr")).to_have_count(2)
    assert page.input_value("#run-a") == runs[0].id


@pytest.mark.parametrize("part", ["chart-", "tile-", "pictures-", "api/episode\\?"])
def test_the_player_recovers_from_a_failed_request(db, visit_live, part):
    record(db, seed=1)
    page = visit_live("page=episodes")
    page.route(re.compile(part), lambda route: route.abort())  # After one failure, it may recover before it is seen.
    page.click(".episodes a")
    expect(page.get_by_text("The server does not answer").locator("visible=true").first).to_be_visible()
    settle(page)
    page.unroute_all(behavior="wait")
    catch_up(page)
    assert "does not answer" not in page.inner_text("body")
    assert colours(page) == [[0, 0, 1]] and readout(page, "reward") == ["1"]
    expect(page.locator(".chart[open]:not(:has(.uplot))")).to_have_count(0)


def test_the_tables_recover_from_a_failed_request(db, visit_live):
    write_returns(db, "one", [1.0])
    page = visit_live()
    expect(page.locator(".runs .link")).to_have_text(["one"])
    page.route(re.compile("api/overview|api/episodes"), lambda route: route.abort(), times=2)
    write_returns(db, "two", [2.0])
    expect(page.locator(".runs .link")).to_have_text(["one", "two"])
    expect(listed(page, 1)).to_have_text(["one", "two"])
    expect(page.locator(".notice:visible")).to_have_count(0)


def test_the_sql_page_keeps_what_was_typed_and_links_only_what_plays(db, visit_live):
    run = record(db, seed=1, episodes=3)
    with db.wrap(Counter(), name="cut") as env:
        env.reset(seed=0)
        env.step(0)
    db.delete(run[1])
    page = visit_live("page=sql")
    expect(page.locator("#download")).to_be_disabled()
    page.get_by_text("least sure").click()
    expect(page.locator("#query-status")).to_have_text("20 rows")

    run_query(page, "from range(500)")
    page.locator("#result").evaluate("box => box.scrollTo(0, 400)")
    run_query(page, "from range(1000, 1500)")
    assert page.locator("#result").evaluate("box => box.scrollTop") == 0

    run_query(page, "from (values ('paint', 0), ('paint', 1), ('cut', 0), ('gone', 0), ('paint', 2)) t(run, episode)")
    expect(page.locator("#result td:first-child")).to_have_text(["Open", "", "", "", "Open"])

    run_query(page, "select count(*) as n from episodes where run = 'paint'")
    page.fill("#query", "select 'half")
    page.click("#to-episodes")
    expect(page.locator("#sql")).to_be_hidden()
    page.click("#to-sql")
    expect(page.locator("#query")).to_have_value("select 'half")
    page.reload()
    expect(page.locator("#query")).to_have_value("select 'half")
    expect(page.locator("#result td")).to_have_text(["2"])


@WATCHES_DOWNLOADS
def test_a_download_is_of_the_result_that_is_shown(db, visit_live):
    run = write_returns(db, "one", [1.0, 2.0])
    page = visit_live("page=sql&q=select count(*) as n from episodes")
    expect(page.locator("#result td")).to_have_text(["2"])
    page.fill("#query", "select 'another'")
    db.delete(run[1])
    catch_up(page)
    expect(page.locator("#query-stale")).to_be_visible()
    downloads = []
    page.on("download", lambda download: downloads.append(download))
    with page.expect_download():
        double_click(page, "#download")
    expect(page.locator("#result td")).to_have_text(["1"])
    assert [download.path().read_text().split() for download in downloads] == [["n", "1"]]


def test_clear_empties_a_where_that_was_never_applied(db, visit_live):
    write_returns(db, "one", [1.0, 2.0])
    page = visit_live("page=episodes")
    page.fill("[name=where]", "episode = 1")
    page.click("[type=reset]")
    expect(page.locator("[name=where]")).to_have_value("")
    expect(listed(page)).to_have_text(["0", "1"])


def test_the_focus_stays_on_its_item(db, either):
    write_returns(db, "m", [1.0, 2.0, 3.0])
    page = either("page=episodes")
    link = page.locator(".episodes a[href$='run=m&episode=1']")
    link.press("Enter")
    expect_step(page, 0)
    page.go_back()
    expect(link).to_be_focused()
    if page.url.startswith("http"):
        write_returns(db, "a", [5.0])
        expect(listed(page, 1)).to_have_text(list("ammm"))
        expect(link).to_be_focused()
    go(page, "rank=-mean")
    best = page.locator(".runs tr:has(.link:text-is('m')) a[title='Watch episode 2']")
    best.press("Enter")
    expect_step(page, 0)
    write_returns(db, "z", [9.0])
    page.go_back()
    expect(best).to_be_focused()


@WATCHES_DOWNLOADS
def test_leaving_an_episode_cancels_its_video(db, visit_live, monkeypatch):
    record(db, seed=0)
    drawn, started, picture = [], threading.Event(), Montage.picture

    def slowly(self, t):
        if len(self) > 100:
            drawn.append(started.set())
            threading.Event().wait(0.05)
        return picture(self, t)

    monkeypatch.setattr(Montage, "picture", slowly)
    page = visit_live("run=paint&episode=0")
    double_click(page, ".video")
    assert started.wait(60)
    expect(page.locator(".video")).to_contain_text("Cancel")
    page.click(".next")
    expect(page.locator(".video")).to_have_text("Save video")
    with page.expect_download(timeout=60_000) as download:
        page.click(".video")
    assert "1" in download.value.suggested_filename and len(drawn) < 1000


def test_a_wrong_token_is_named(db, visit_live, browser):
    write(db)
    address = visit_live().url
    with browser.new_page() as page:
        page.goto(address.partition("?")[0].partition("#")[0])
        expect(page.get_by_role("alert")).to_have_count(0)
        page.fill("[name=token]", "0123")
        page.press("[name=token]", "Enter")
        expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
