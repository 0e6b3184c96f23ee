"""The HTML that a notebook shows for a database, a run and an episode. Stored text is escaped in one place, `_text`."""

import base64
import html
import io
import json
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from .schema.columns import Columns
from .schema.episode import Episode
from .schema.layout import known_returns
from .schema.run import Run, columns_of_each_layout
from .schema.runtime.terminal import printable

_MAX_ROWS = 40
_MAX_TEXT_LENGTH = 200
_THUMBNAIL_COUNT = 5
_THUMBNAIL_SIZE = (160, 160)


def database_html(path: str, runs: Sequence[Run]) -> str:
    """A table with a row for each run, the newest last."""
    if not runs:
        return _page(f"rollbook database at {path}", _paragraph("It has no runs yet."))
    rows = []
    for run in runs[-_MAX_ROWS:]:
        snapshot = run._current_snapshot()
        episodes, env = snapshot.finished.rows, snapshot.description["env"]
        count = f"{len(episodes):,}" + ("" if snapshot.complete else " (incomplete)")
        steps = int(episodes["length"].sum())
        rows.append((run.name, env, count, steps, *_mean_min_max_return(episodes), snapshot.label["tags"]))
    older = _paragraph(f"{len(runs) - len(rows):,} older runs are not shown.") if len(runs) > len(rows) else ""
    header = ("run", "env", "episodes", "steps", "mean return", "worst", "best", "tags")
    return _page(f"rollbook database at {path}", _table(header, rows), older)


def run_html(run: Run) -> str:
    """A run's returns, how it was made, and its columns."""
    snapshot = run._current_snapshot()
    episodes = snapshot.finished.rows
    properties = {
        **{key: snapshot.description.get(key) for key in ("env", "policy", "checkpoint", "seed")},
        "episodes": len(episodes),
        "interrupted": len(snapshot.interrupted.rows) or None,
        "steps": int(episodes["length"].sum()),
        **dict(zip(("mean return", "worst", "best"), _mean_min_max_return(episodes), strict=True)),
        "tags": snapshot.label["tags"],
    }
    warning = "" if snapshot.complete else _paragraph(f"The {snapshot.incomplete_message(run.name)}")
    tables = _side_by_side(_property_table(properties), _column_table(columns_of_each_layout(snapshot)))
    return _page(f"Run {run.name}", warning, tables)


def episode_html(episode: Episode) -> str:
    """An episode's outcome, a few of its frames, and its columns."""
    names = episode.agents
    agents = {name: episode.agent(name) for name in names[:_MAX_ROWS]} if len(names) > 1 else {}
    endings = [name for name in ("terminated", "truncated") if getattr(episode, name)]
    properties = {
        "seed": episode.seed,
        "steps": len(episode),
        "return": "no rewards" if episode.total_reward is None else episode.total_reward,
        **{f"return of {name}": track.total_reward for name, track in agents.items()},
        "ending": "interrupted" if episode._interrupted else " and ".join(endings),
    }
    columns = _column_table(track._open() for track in (*agents.values(), episode))
    agent = f", agent {episode._agent}" if episode._agent else ""
    title = f"Episode {episode.index} of run {episode.run.name}{agent}"
    return _page(title, _thumbnails(episode), _side_by_side(_property_table(properties), columns))


def _mean_min_max_return(episodes: np.ndarray) -> tuple[float, float, float] | tuple[None, None, None]:
    totals = known_returns(episodes)
    if not len(totals):
        return None, None, None
    with np.errstate(all="ignore"):
        return float(totals.mean()), float(totals.min()), float(totals.max())


def _thumbnails(episode: Episode) -> str:
    """A few evenly spaced frames, from the reset to the final state."""
    from PIL import Image

    if "frame" not in episode:
        return ""
    thumbnails = []
    for step in np.unique(np.linspace(0, len(episode), _THUMBNAIL_COUNT).astype(int)).tolist():
        frame = episode.read("frame", step, step + 1)[0]
        if not isinstance(frame, np.ndarray) or frame.dtype != np.uint8 or frame.shape[2:] != (3,) or not frame.size:
            return ""  # Only RGB is shown here. rollbook.analysis handles other kinds of image.
        image, buffer = Image.fromarray(frame), io.BytesIO()
        image.thumbnail(_THUMBNAIL_SIZE)
        image.save(buffer, "PNG")
        source = f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"
        thumbnails.append(f'<div><img src="{source}" alt="frame {step}"><br><small>step {step:,}</small></div>')
    return _side_by_side(*thumbnails, gap=6)


def _column_table(layouts: Iterable[Columns]) -> str:
    """A row for each distinct column, with the agents that have it if any has a name."""
    agents_by_column: dict[tuple[str, str, str], dict[str, None]] = {}
    for columns in layouts:
        for name, stored in columns.leaves():
            agents = agents_by_column.setdefault((name, *stored.type()), {})
            if columns.agent and name != "frame":
                agents[columns.agent] = None
    width = 4 if any(agents_by_column.values()) else 3
    rows = [(*cells, ", ".join(agents))[:width] for cells, agents in agents_by_column.items()]
    more = _paragraph(f"and {len(rows) - _MAX_ROWS:,} more") if len(rows) > _MAX_ROWS else ""
    header = ("column", "type", "shape of a row", "agents")[:width]
    return f"<div>{_table(header, rows[:_MAX_ROWS])}{more}</div>" if rows else ""


def _property_table(properties: Mapping[str, object]) -> str:
    """A row for each name and value, leaving out empty values."""
    shown = {key: value for key, value in properties.items() if value not in (None, {}, "")}
    if "seed" in shown:  # A seed is an identifier, and takes no thousands separators.
        shown["seed"] = str(shown["seed"])
    return _table((), shown.items())


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    head = "".join(f"<th>{_text(title)}</th>" for title in header)
    body = "".join(
        f"<tr><th>{_text(first)}</th>{''.join(f'<td>{_text(cell)}</td>' for cell in rest)}</tr>"
        for first, *rest in rows
    )
    thead = f"<thead><tr>{head}</tr></thead>" if head else ""
    return f'<table style="margin: 0">{thead}<tbody>{body}</tbody></table>'


def _side_by_side(*parts: str, gap: int = 32) -> str:
    style = f"display: flex; flex-wrap: wrap; align-items: start; gap: {gap}px; margin-bottom: 8px"
    return f'<div style="{style}">{"".join(parts)}</div>'


def _paragraph(text: str) -> str:
    return f"<p>{_text(text, shorten=False)}</p>"


def _page(title: str, *parts: str) -> str:
    # The classes keep MathJax, in either version, from reading a name with two dollar signs as a formula.
    heading = f"<p><strong>{_text(title, shorten=False)}</strong></p>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{"".join(parts)}</div>'


def _text(value: object, shorten: bool = True) -> str:
    """A value formatted for people, and escaped for HTML."""
    if isinstance(value, Mapping):
        text = ", ".join(f"{key}={json.dumps(item, ensure_ascii=False)}" for key, item in value.items())
    elif isinstance(value, int | float):
        text = f"{value:,}" if isinstance(value, int) else f"{value:,.6g}"
    else:
        text = "" if value is None else str(value)
    return html.escape(printable(f"{text[:_MAX_TEXT_LENGTH]}…" if shorten and len(text) > _MAX_TEXT_LENGTH else text))
