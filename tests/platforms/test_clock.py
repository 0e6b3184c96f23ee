"""Windows' clock stands still for 16 ms at a time. Wine's does not, so here it is stopped."""

from datetime import UTC, datetime

from support import write


def test_runs_keep_their_order_within_one_tick(db, monkeypatch):
    class Stopped(datetime):
        @classmethod
        def now(cls, tz):
            return datetime(2020, 1, 1, tzinfo=UTC)

    monkeypatch.setattr("rollbook.schema.description.datetime", Stopped)
    for name in "abcdef":
        write(db, name)
    assert [run.name for run in db.runs()] == list("abcdef")
