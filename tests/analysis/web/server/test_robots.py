"""What the player shows of a robot: its task, one joint at a time, and its plans."""

import numpy as np
import pytest
from playwright.sync_api import expect

import rollbook
from viewing import axis_labels, expect_step, go

JOINTS = "[data-column='action by joint']"


def test_the_task_and_a_joints_command_beside_its_value(db, visit_live):
    labels = {"action": ["hip", "knee"], "observation.state": ["knee", "grip", "hip"]}
    with db.writer("r", labels=labels) as writer:
        state, action = np.arange(5.0)[:, None] + [100, 200, 0], np.arange(4.0)[:, None] + [0.5, 100.5]
        info = {"task": ["<b>reach</b>"] * 2 + ["lift"] * 2}
        writer.add_episode({"state": state}, action, None, terminated=True, truncated=False, info=info)
    page = visit_live("run=r&episode=0&step=1")
    expect(page.locator(".task")).to_have_text("<b>reach</b>")
    expect(page.locator(f"{JOINTS} .readout div")).to_have_text(["commanded1.5", "measured1"])
    page.select_option(f"{JOINTS} select", label="knee")
    expect(page.locator(f"{JOINTS} .readout div")).to_have_text(["commanded101.5", "measured101"])
    assert axis_labels(page, "action by joint") == ["100", "101", "102", "103"]
    page.wait_for_url("**pick.action+by+joint=knee")
    go(page, "run=r&episode=0&step=4")
    expect(page.locator(".task")).to_have_text("lift")


@pytest.mark.parametrize(("step", "made"), [(0, 0), (5, 3), (256, 255)])
def test_the_latest_plan_stands_ahead_of_the_actions(db, visit_live, step, made):
    def planner(observation, context):
        return np.float32(context.t / 1000 + np.arange(5)[:, None] / 10)

    db.record("MountainCarContinuous-v0", rollbook.chunked(planner, execute=3), seed=0, max_steps=300, name="r")
    page = visit_live(f"run=r&episode=0&step={step}")
    expect_step(page, step)
    expect(page.locator(f"{JOINTS} .plan i")).to_have_count(5)
    titles = [dot.get_attribute("title").split(": ") for dot in page.locator(f"{JOINTS} .plan i").all()]
    assert [where for where, _ in titles] == [f"planned for step {made + ahead}" for ahead in range(5)]
    assert [float(value) for _, value in titles] == pytest.approx(made / 1000 + np.arange(5) / 10, abs=0.006)
