"""Success, annotations and notes in the viewer, and writing them with `serve --write`."""

import httpx
import pytest
from playwright.sync_api import expect

from viewing import expect_step, go, listed, record, serving, signed_in, write_returns

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.DataWarning")  # As in `rollbook serve`.
ODD = "it's <b>odd</b>"


@pytest.mark.parametrize("fixture", ["visit", "visit_live"])
def test_columns_to_sort_filter_group_and_show(db, request, fixture):
    run = write_returns(db, "one", [10.0, 20.0, 30.0, 40.0, 50.0], success=[True, True, False, False, False])
    db.annotate(run, kind=[None, ODD, "crash", "crash", ODD], cost=[2.5, float("nan"), 10, None, 9])
    db.annotate(run, size=[1, 2, 3, 4, 2**60 + 1], success=[None] * 4 + [True])
    db.note(run[3], "late", step=0)
    db.note(run[3], "whole")
    page = request.getfixturevalue(fixture)("page=episodes")
    expect(page.locator(".episodes th.finding")).to_have_text(["success", "cost", "kind", "size", "notes"])
    rows = page.locator(".episodes tbody tr")
    expect(rows.nth(3).locator(".finding")).to_have_text(["false", "\N{EN DASH}", "crash", "4", "whole · late"])
    expect(rows.nth(4).locator(".finding")).to_have_text(["true", "9.00", ODD, str(2**60 + 1), "\N{EN DASH}"])
    for order in ("04213", "24013"):
        page.click("th:text-is('cost'), th button:text-is('cost')")
        expect(listed(page)).to_have_text(list(order))
    page.click("[type=reset]")
    page.select_option("[name=group]", "kind")
    cells = ["crash", "2", "40%", "35.00", "1.00", ODD, "2", "40%", "35.00", "1.00", "(not given)", "1", "20%", "10.00"]
    expect(page.locator("#groups td")).to_have_text([*cells, "1.00"])
    page.click("#groups tbody tr >> nth=1")
    expect(listed(page)).to_have_text(["1", "4"])
    page.fill("[name=cost_from]", "3")
    expect(listed(page)).to_have_text(["4"])
    for filters, numbers in ("notes_is=not+null", "3"), ("success_is=true&kind_is=null", "0"), ("cost_is=9", "4"):
        go(page, f"page=episodes&{filters}")
        expect(listed(page)).to_have_text(list(numbers))
    go(page, "page=episodes&kin_is=crash")
    expect(page.locator("#episodes-error")).to_contain_text("to filter by")

    go(page, "")
    expect(page.locator(".runs td.success")).to_contain_text("60%")
    expect(page.locator(".runs .remarks")).to_contain_text("annotated in 1 episodes, and the environment's in 4")
    for measure, count, mean, numbers in [
        ("success", "5", "0.600", "014"),
        (f"kind={ODD}", "4", "0.500", "14"),
        ("notes", "5", "0.200", "3"),
        ("cost", "4", "NaN", "2"),
    ]:
        page.select_option("#measure", measure)
        expect(page.locator(".runs .count, .runs .mean")).to_have_text([count, mean])
        page.locator(".runs .bar").last.press("Enter")
        expect(listed(page)).to_have_text(list(numbers))
        page.go_back()
    expect(page.locator("#start-review")).to_be_hidden()


def test_a_curve_of_an_annotation(db, visit_live):
    for step in (1, 2):
        db.annotate(
            record(db, f"s/{step}", seed=1, sweep="s", checkpoint_step=step, frames=False), cost=[step, 3 * step]
        )
    page = visit_live("value=cost")
    expect(page.locator(".curves .point title")).to_contain_text(["s/1: 2.00", "s/2: 4.00"])


def test_a_review_by_keyboard(db, visit_live):
    run = record(db, seed=1, episodes=5)
    db.annotate(run[1], label="good")
    page = visit_live("page=episodes&label_is=null&sort=episode&order=descending", write=True)

    def press(key, place):
        page.keyboard.press(key)
        expect(page.locator("#queue output")).to_have_text(place)
        expect(page.locator("#review[aria-busy]")).to_have_count(0)

    expect(listed(page)).to_have_text(list("4320"))
    press("r", "1 of 4")
    press("2", "2 of 4")
    page.keyboard.press("Shift+ArrowRight")
    expect_step(page, 10)
    page.keyboard.press("n")
    page.keyboard.type("1 j - turns <i>late</i>")
    press("Enter", "2 of 4")
    expect(page.locator(".status")).to_contain_text("Step 101 j - turns <i>late</i>")
    press("j", "3 of 4")
    press("1", "4 of 4")
    page.reload()
    expect_step(page, 0)
    press("k", "3 of 4")
    expect(page.locator("#label-keys [aria-pressed=true]")).to_have_text("1 good")
    press("0", "3 of 4")
    page.fill("#label-name", "success")
    page.fill("#label-choices", "true, false")
    page.keyboard.press("Enter")
    press("2", "4 of 4")
    press("1", "4 of 4")
    expect(page.locator(".metadata")).to_contain_text("success true")
    expect(page.locator("#saved")).to_contain_text("the last")
    page.fill("#label-name", "length")
    page.click("#label-keys button >> nth=0")
    expect(page.locator("#problem")).to_contain_text("built-in")
    expected = [{"success": True}, {"label": "good"}, {"success": False}, {}, {"label": "bad"}]
    assert [episode.annotations for episode in run] == expected
    assert db.sql("select episode, step, text from notes").fetchall() == [(3, 10, "1 j - turns <i>late</i>")]


def test_a_review_follows_renames_and_passes_deleted_episodes(db, visit_live):
    run, other = record(db, "a", seed=1, episodes=4), record(db, "b", seed=1, episodes=4)
    page = visit_live("page=episodes&in=a", write=True)
    expect(listed(page)).to_have_text(list("0123"))
    page.keyboard.press("r")
    expect(page.locator("#queue output")).to_have_text("1 of 4")
    db.delete(run[1])
    page.keyboard.press("1")
    expect(page.locator("#queue output")).to_have_text("3 of 4")
    expect(page.locator("#review[aria-busy]")).to_have_count(0)
    db.rename(run, "c")
    db.rename(other, "a")
    page.keyboard.press("j")
    expect(page.locator("#queue output")).to_have_text("4 of 4")
    assert "run=c" in page.url and run[0].annotations == {"label": "good"}


def test_the_label_null_is_text(db, visit_live):
    db.annotate(record(db, seed=1, episodes=4), kind=["null", None, "not null", "=null"])
    page = visit_live("page=episodes")
    expect(listed(page)).to_have_count(4)
    for label, numbers in ("null", "0"), ("(not given)", "1"), ("not null", "2"), ("=null", "3"), ("(given)", "023"):
        page.select_option("[name=kind_is]", index=page.locator("[name=kind_is] option").all_inner_texts().index(label))
        expect(listed(page)).to_have_text(list(numbers))


def test_a_write_needs_the_flag_the_token_and_the_pages_origin(db, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run = write_returns(db, "one", [1.0])
    label, before = {"name": "label", "value": "good"}, set(db.path.rglob("*"))
    for write in (False, True):
        with serving(db.path, write=write) as address:
            client = signed_in(address)
            base, own = client.get("api/episode?run=one&episode=0").json()["base"], str(client.base_url).rstrip("/")

            def status(route, body, origin=own, client=client):
                return client.post(route, json=body, headers={"Origin": origin} if origin else {}).status_code

            for route, body in (f"{base}/annotation", label), (f"{base}/note", {"text": "x", "step": 0}):
                if not write:
                    assert status(route, body) == 404
                    continue
                for origin in (None, "null", "http://127.0.0.1:9", f"{own}.other.example"):
                    assert status(route, body, origin) == 403
                with httpx.Client(base_url=own, trust_env=False) as stranger:
                    assert status(route, body, client=stranger) == 403
                assert client.get(route).status_code == 405
                for bad in ([], {}, dict.fromkeys(body, (1,)), dict.fromkeys(body, "x" * (1 << 20))):
                    assert status(route, bad) == 400
                assert status(route.replace(base.split("/")[4], "0" * 16), body) == 404
            assert set(db.path.rglob("*")) == before
            assert status(f"{base}/annotation", label) == (204 if write else 404)
    assert [path.name[:6] for path in set(db.path.rglob("*")) - before] == ["notes-"]
    assert run[0].annotations == {"label": "good"}
