"""A random walk through the live viewer while the database changes. Each page is checked against the Python API.

ROLLBOOK_WALKS=100 takes that many walks.
"""

import os
import random
import re
from urllib.parse import parse_qs

import numpy as np
import pytest

from support import Counter
from viewing import PIXEL, catch_up, go, settle

pytestmark = pytest.mark.filterwarnings("ignore::rollbook.DataWarning")  # As in `rollbook serve`.
MOVES, NAMES, OFFLINE = 50, ["a", "b", "c", "d", "e é&"], "The server does not answer"
QUERY = "select run, episode, total_reward from episodes order by total_reward limit 3"
# What a user can read on the page.
READ = f"""() => {{
  const all = (selector, root = document) => [...root.querySelectorAll(selector)].filter(one => one.checkVisibility());
  const texts = (selector, root) => all(selector, root).map(one => one.innerText);
  const rows = selector => all(selector).map(row => texts("th, td", row));
  return {{
    address: location.hash.slice(1), body: document.body.innerText, main: all("main").map(main => main.id),
    totals: texts("#totals dd"), runs: rows(".runs tbody tr:not(.remarks)"), episodes: rows(".episodes tbody tr"),
    pairs: rows(".pairs tbody tr"), result: rows("#result tbody tr"), isStale: all("#query-stale").length > 0,
    title: document.title, sides: all("#run-a, #run-b").map(picker => picker.value),
    links: all(":is(.episodes, .pairs) tbody a").map(link => link.hash.slice(1)),
    compare: all("#compare").flatMap(picker => [...picker.options].slice(1).map(option => option.text)),
    panes: all(".pane").map(pane => ({{
      run: pane.querySelector(".episode").value, runs: [...pane.querySelector(".episode").options].map(one => one.text),
      episode: pane.querySelector(".number input").value, facts: texts(".facts > span", pane),
      status: texts(".status b", pane), rewards: texts("[data-column=reward] dd", pane),
      colour: all(".view canvas", pane).map({PIXEL}),
    }})),
  }};
}}"""


class Marked(Counter):
    """Its frames and rewards tell its run, seed and step from any other's."""

    def __init__(self, mark):
        super().__init__(lambda seed: 3 + (seed + mark) % 4)
        self.mark = mark

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 10.0 * self.mark + self.last_seed + self.t / 4, *rest

    def render(self):
        return np.full((8, 8, 3), (self.t, self.mark, self.last_seed), np.uint8)


def number(text):
    return float(text.replace(",", ""))


def about(*values):
    return pytest.approx(list(values), abs=0.006)


class Checker:
    """Compares what was read with the database. Just after a request has failed, a value may be missing."""

    def __init__(self, db, seen):
        self.seen, self.fields = seen, parse_qs(seen["address"])
        self.runs = {run.name: run for run in db.runs()}
        self.episodes = {(name, episode.index): episode for name, run in self.runs.items() for episode in run}
        self.failed = OFFLINE in seen["body"]

    def field(self, name, default=None):
        return self.fields.get(name, [default])[0]

    def linked(self, side=""):
        """The episode that each row's link opens."""
        links = map(parse_qs, self.seen["links"])
        return [self.episodes[link[f"run{side}"][0], int(link[f"episode{side}"][0])] for link in links]

    def check(self):
        page = "player" if "run" in self.fields else self.field("page", "overview")
        if not (self.failed and not self.seen["main"]):
            getattr(self, f"check_{page}")()

    def check_overview(self):
        self.check_episodes()
        returns = {name: [episode.total_reward for episode in run] for name, run in self.runs.items()}
        if self.failed and not self.seen["runs"]:
            return
        assert sorted(row[0] for row in self.seen["runs"]) == sorted(self.runs)
        for name, count, mean, _, *landmarks, _ in self.seen["runs"]:
            figures = (function(returns[name]) for function in (len, np.mean, min, np.median, max))
            assert list(map(number, (count, mean, *landmarks))) == about(*figures)

    def check_episodes(self):
        steps = sum(map(len, self.episodes.values()))
        assert list(map(number, self.seen["totals"])) == [len(self.runs), len(self.episodes), steps]
        low, high = float(self.field("total_reward_from", "-inf")), float(self.field("total_reward_to", "inf"))
        wanted = [key for key in sorted(self.episodes) if low <= self.episodes[key].total_reward <= high]
        wanted = [key for key in wanted if key[0] in self.fields.get("in", self.runs)]
        value = (lambda key: self.episodes[key].total_reward) if self.field("sort") else (lambda key: key[0])
        wanted.sort(key=value, reverse=self.field("order") == "descending")
        rows = self.seen["episodes"]
        assert [(name, int(index)) for name, index, *_ in rows] == wanted[:20] or (self.failed and not rows)
        for (name, index, seed, length, total, _, _, *labels, _), episode in zip(rows, self.linked(), strict=True):
            assert (name, int(index)) == (episode.run.name, episode.index)
            assert list(map(number, (seed, length, total))) == about(episode.seed, len(episode), episode.total_reward)
            assert [label for label in labels if label != "\N{EN DASH}"] == list(episode.annotations.values())

    def check_compare(self):
        pairs = []
        if {self.field("a"), self.field("b")} <= self.runs.keys() and not self.failed:
            a, b = (self.runs[self.field(side)] for side in "ab")
            pairs = [[x.seed, x.total_reward, y.total_reward] for x in a for y in b if x.seed == y.seed]
        assert sorted(list(map(number, row[:3])) for row in self.seen["pairs"]) == sorted(pairs)
        assert self.seen["sides"] == [self.field(side, "") for side in "ab"]
        for row, x, y in zip(self.seen["pairs"], self.linked(), self.linked("2"), strict=True):
            assert [x.run.name, y.run.name] == self.seen["sides"] and x.seed == y.seed == number(row[0])

    def check_sql(self):
        if self.field("q") == QUERY and not self.seen["isStale"] and not self.failed:
            totals = sorted(episode.total_reward for episode in self.episodes.values())
            assert [number(row[-1]) for row in self.seen["result"]] == totals[:3]
            for *_, name, index, total in self.seen["result"]:
                assert self.episodes[name, int(index)].total_reward == number(total)

    def check_player(self):
        ids = {run.id: name for name, run in self.runs.items()}
        sides = [side for side in ("", "2") if f"run{side}" in self.fields]
        keys = [(self.field(f"run{side}"), int(self.field(f"episode{side}"))) for side in sides]
        keys = [(ids.get(name, name), index) for name, index in keys]
        if not all(key in self.episodes for key in keys):
            assert not self.seen["main"] and re.search("no run|no episode", self.seen["body"])
            return
        assert self.seen["title"].startswith("{} · episode {} · ".format(*keys[0]))
        for (name, index), pane in zip(keys, self.seen["panes"], strict=True):
            episode, step = self.episodes[name, index], int(self.field("step"))
            assert (pane["run"], pane["episode"], pane["runs"]) == (name, str(index), list(self.runs))
            facts = [f"return {episode.total_reward:,.2f}", f"steps {len(episode)}", f"seed {episode.seed}"]
            facts.append("terminated" if episode.terminated else "truncated")
            if parent := episode.run.provenance.get("parent"):
                source = ids.get(parent["run_id"], "a run that is not here")
                facts.append(f"branched from {source} · episode {parent['episode']} · step {parent['step']}")
            assert pane["facts"] == facts + [f"{key} {value}" for key, value in episode.annotations.items()]
            assert pane["status"] == [f"Step {step}"]
            frame = episode["frame"][min(step, len(episode)), 0, 0].tolist()
            assert pane["colour"] == [frame] or (self.failed and pane["colour"] == [[0, 0, 0]])
            reward = f"{episode['reward'][step]:g}" if step < len(episode) else "\N{EN DASH}"
            assert pane["rewards"] == [reward] or (self.failed and not pane["rewards"])
        for option in self.seen["compare"]:
            name, index, total = re.fullmatch(r"(.*) · episode (\d+).* · (.*)", option).groups()
            assert [number(total)] == about(self.episodes[name, int(index)].total_reward)


class Walker:
    def __init__(self, db, seed):
        self.db, self.rng, self.marks, self.page = db, random.Random(seed), {}, None
        for _ in range(3):
            self.add_run()
        self.add_branch()

    def free_name(self):
        taken = {run.name for run in self.db.runs()} if self.marks else ()
        return self.rng.choice([name for name in NAMES if name not in taken] or [f"r{self.rng.getrandbits(24)}"])

    def any_run(self):
        return self.rng.choice(self.db.runs())

    def add_run(self):
        mark, count = len(self.marks) + 1, self.rng.randint(2, 5)
        run = self.db.record(lambda: Marked(mark), "random", name=self.free_name(), episodes=count, seed=0, frames=True)
        self.marks[run.id] = mark

    def add_branch(self):
        episode = self.rng.choice(list(self.any_run()))
        mark = self.marks[episode.run.id]
        run = self.db.branch(episode, 2, "random", env=lambda: Marked(mark), name=self.free_name(), frames=True)
        self.marks[run.id] = mark

    def rename(self):
        """Another run often takes the old name."""
        first, second = self.rng.sample(self.db.runs(), 2)
        name = first.name
        self.db.rename(first, self.free_name())
        if self.rng.random() < 0.7:
            self.db.rename(second, name)

    def delete(self):
        if len(run := self.any_run()) > 1 and self.rng.random() < 0.7:
            self.db.delete(self.rng.choice(list(run)))
        elif len(self.db.runs()) > 2:
            self.db.delete(run)

    def annotate(self):
        self.db.annotate(self.rng.choice(list(self.any_run())), label=self.rng.choice(["good", "bad"]))

    def compact(self):
        self.db.compact()

    def any_of(self, selector):
        found = self.page.locator(f"{selector} >> visible=true")
        return found.nth(self.rng.randrange(count)) if (count := found.count()) else None

    def follow_link(self):
        link = self.any_of("main :is(a[href]:not(#examples a), .next, .previous, [data-field=total_reward] button)")
        link.press("Enter") if link else self.turn_page()

    def turn_page(self):
        self.any_of("nav a").click()

    def pick(self):
        if picker := self.any_of(":is(.pane .episode, #compare, #run-a, #run-b, [name=in])"):
            picker.select_option(index=self.rng.randrange(picker.locator("option").count()))

    def type_address(self):
        a, b = self.any_run(), self.any_run()
        episode = f"run={a.name}&episode={self.rng.choice(list(a)).index}"
        address = self.rng.choice([episode, episode, f"page=compare&a={a.name}&b={b.name}", f"page=sql&q={QUERY}"])
        go(self.page, address.replace("é&", "é%26"))

    def step(self):
        self.page.keyboard.press(self.rng.choice(["ArrowRight", "End", "+"]))

    def back(self):
        self.page.evaluate("async () => navigation.canGoBack && void (await navigation.back().finished)")

    def forward(self):
        self.page.evaluate("async () => navigation.canGoForward && void (await navigation.forward().finished)")

    def reload(self):
        self.page.reload()

    def walk(self, page):
        changes = [self.rename, self.rename, self.delete, self.annotate, self.add_run, self.add_branch, self.compact]
        moves = [self.follow_link] * 5 + [self.pick, self.back, self.type_address] * 3
        moves += [self.turn_page, self.step, self.step, self.forward, self.reload]
        self.page, drops = page, random.Random(self.rng.random())
        share = 0
        page.route("**/api/**", lambda route: route.abort() if drops.random() < share else route.continue_())
        for _ in range(MOVES):
            move = self.rng.choice(changes if self.rng.random() < 0.3 else moves)
            share = 0.3 * (self.rng.random() < 0.2)
            print(move.__name__, "with failures" * bool(share), page.url.partition("#")[2])
            move()
            if move in changes:
                catch_up(page)
            if share:
                self.check(is_dropping=True, is_behind=move in changes)
                share = 0
                catch_up(page)
            self.check()

    def check(self, is_dropping=False, is_behind=False):
        """A page that could not learn of a change says so, and stays as it was."""
        settle(self.page)
        checker = Checker(self.db, self.page.evaluate(READ))
        assert is_dropping or not checker.failed
        if not (checker.failed and is_behind):
            checker.check()


@pytest.mark.parametrize("seed", range(int(os.environ.get("ROLLBOOK_WALKS", 1))))
def test_every_name_and_number_is_the_databases(db, visit_live, seed):
    walker, page = Walker(db, seed), visit_live()
    settle(page)
    walker.walk(page)
