"""What the names of a log's columns say: which may be the score, which the step, and which tell runs apart."""

import functools
import re
from collections.abc import Sequence

from ...schema.errors import NotFound, listing, suggest

LOG_FILE = "log_file"  # Only logs have this column. In a table that has it, NULL means that nothing was logged.
ABANDONED = "abandoned_rows"  # How many rows of the row's log were dropped for a restore.
PARTED_BY = "log_parted_by"  # The columns, between tabs, whose values a statistic must not pool.
EVENT_STEP = "event_step"
_SB3_STEP = "time/total_timesteps"
METHOD_NAMES = ("method", "algorithm", "algo", "alg", "agent", "model", "policy", "variant", "exp_name")
TASK_NAMES = ("task", "env", "env_id", "environment", "game")
RUN_NAMES = ("seed", "run", "run_name", "run_id", "trial")
LABEL_NAMES = frozenset((*METHOD_NAMES, *TASK_NAMES, *RUN_NAMES))

# The steps of Weights & Biases and TensorBoard, as they spell them. They count whatever the training program chose.
LOGGER_STEPS = ("_step", "Step", EVENT_STEP)

_ENVIRONMENT_STEPS = re.compile(
    r"(.*[/.])?(num_)?(total|global|checkpoint)?_?(env|environment)?_?"
    r"(steps?|timesteps?|frames|interacts|interactions)(_total|_sampled|_sampled_lifetime)?",
    re.IGNORECASE,
)
_SCORE = re.compile(r"reward|return|success|(?<![a-z])(rew|score)(?![a-z])|epret|eprew|^value$", re.IGNORECASE)
_COUNTER = re.compile(r"(.*[/.])?(i_)?(episode|ep|epoch|iteration|iter|update)s?([_ ](number|num|index|id))?", re.I)
_CLOCK = re.compile(r"(.*[/._ ])?((wall|run|date)?time(stamp)?|date|elapsed|created_at)", re.IGNORECASE)
_MOST_LISTED = 40


@functools.lru_cache(4096)
def is_step(name: str) -> bool:
    return name in LOGGER_STEPS or bool(_ENVIRONMENT_STEPS.fullmatch(name))


@functools.lru_cache(4096)
def is_score(name: str) -> bool:
    return bool(_SCORE.search(name))


def is_counter(name: str) -> bool:
    """Whether this is the name of a count of episodes or iterations."""
    return bool(_COUNTER.fullmatch(name))


def is_clock(name: str) -> bool:
    return bool(_CLOCK.fullmatch(name))


def may_be_length(step: str) -> bool:
    """Whether a step column is named as each episode's length often is: "steps", but not "step" or "total_steps"."""
    return step.lower().endswith("s") and not re.search("total|global", step, re.IGNORECASE)


def score_column(numeric: Sequence[str]) -> str:
    """Among the names of the numeric columns, the one that holds the score. Doubt is an error."""
    likely = [name for name in numeric if name.lower() == "score"] or list(filter(is_score, numeric))
    if len(likely) > 1:
        raise NotFound(f"the value could be {listing(sorted(likely), _MOST_LISTED)}. Name one as value (--value).")
    if not likely:
        advice = suggest("score", numeric, "columns of numbers")
        raise NotFound(f"the table has no column 'score'. {advice} Name yours as value (--value).")
    return likely[0]


def step_column(numeric: Sequence[str]) -> str:
    """Among the names of the numeric columns, the one that holds the step. Doubt is an error."""
    likely = [_SB3_STEP] if _SB3_STEP in numeric else sorted(filter(is_step, numeric))
    counters = [name for name in likely if name in LOGGER_STEPS]
    caution = f"{listing(counters)} is the logger's own count, which may be of iterations and not environment steps."
    if len(likely) > 1:
        raise NotFound(
            f"the step could be {listing(likely, _MOST_LISTED)}. {caution + ' ' if counters else ''}"
            "Name one as x (--x)."
        )
    if not likely:
        raise NotFound(
            f"no column is named as environment steps are. Name one of {listing(numeric, _MOST_LISTED)} as x (--x)."
        )
    if counters and counters != [EVENT_STEP]:  # An event file has no other step, unless a tag holds one.
        raise NotFound(f"{caution} Name it, or another column, as x (--x).")
    return likely[0]
