"""The player's 3D view in a real browser, against `analysis.draw` and against places worked out by hand."""

import base64
import importlib.util
import io
from urllib.parse import urlencode

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect
from scene_envs import MODEL, Changing, difference

import rollbook
from rollbook import analysis
from rollbook.analysis.scenes import drawing
from support import pictures_in, write
from viewing import expect_step, fields, go, readout

mujoco = pytest.importorskip("mujoco")
# Nothing is lit but a ball, which glows. The camera is 4 m from the origin, and sees 4 m to either side of it.
BALL = """
<mujoco>
  <visual>
    <global fovy="90" offwidth="400" offheight="400"/>
    <headlight ambient="0 0 0" diffuse="0 0 0" specular="0 0 0"/>
  </visual>
  <statistic extent="4"/>
  <asset><material name="glow" rgba="1 0 0 1" emission="1"/></asset>
  <worldbody>
    <camera name="front" pos="0 -4 0" xyaxes="1 0 0 0 0 1" fovy="90"/>
    <body name="arm"><freejoint/><geom size=".15" pos="0 0 1" material="glow"/></body>
  </worldbody>
</mujoco>
"""
RED, BLUE = 0, 2


def swinging(db, name="arm", steps=300, height=0.0, final=True):
    """On step t the arm is at x = t / 200 - 1, and is turned about y by t / 100."""
    with db.writer(name) as writer:
        writer.add_episode(
            np.arange(steps + 1), np.zeros(steps), np.ones(steps), terminated=True, truncated=False, seed=0
        )
    poses = [[[t / 200 - 1, 0, height, np.cos(t / 200), 0, np.sin(t / 200), 0]] for t in range(steps + final)]
    db.add_scene(writer.run, mujoco.MjModel.from_xml_string(BALL), poses=lambda _: poses, bodies=["arm"])


def ball_at(t, height=0.0):
    return pytest.approx([t / 200 - 1 + np.sin(t / 100), height + np.cos(t / 100)], abs=0.03)


def picture(page, pane=0):
    address = page.locator(".scene canvas").nth(pane).evaluate("canvas => canvas.toDataURL()")
    return np.array(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).convert("RGB"))


def seen(page, channel=RED, pane=0):
    """The x and z of what has this colour, for a camera of 90 degrees that is 4 m away."""
    pixels = picture(page, pane).astype(int)
    rows, columns = np.nonzero(pixels[..., channel] - pixels[..., 2 - channel] > 20)
    height, width, _ = pixels.shape
    return [(columns.mean() + 0.5 - width / 2) * 8 / height, (height / 2 - rows.mean() - 0.5) * 8 / height]


def show(page, address, step):
    go(page, f"{address}&step={step}")
    expect_step(page, step)


def requested(page):
    urls = []
    page.on("request", lambda request: urls.append(request.url.partition("?")[0].rpartition("/")[2]))
    return urls


def test_a_shape_is_where_its_body_puts_it(db, either):
    swinging(db, final=False)
    page = either()
    for step in (0, 127, 128, 299):
        show(page, "run=arm&episode=0&camera=front", step)
        assert seen(page) == ball_at(step)
    expect(page.locator(".notes .hint")).to_have_count(0)
    page.keyboard.press("End")
    expect(page.locator(".scene .absence")).to_have_text("The final pose was not recorded")
    assert not picture(page).any()
    show(page, "run=arm&episode=0&body=arm&azimuth=90&elevation=0&distance=4", 100)
    assert seen(page) == pytest.approx([np.sin(1), np.cos(1)], abs=0.03)
    show(page, "run=arm&episode=0&lookat=0,0,1&azimuth=-90&elevation=0&distance=4", 0)
    assert seen(page) == pytest.approx([1, 0], abs=0.03)
    show(page, "run=arm&episode=0&camera=<b>", 1)
    expect(page.locator(".scene .losses")).to_have_text('no camera "<b>"')


def test_it_looks_as_it_is_drawn(db, either):
    """Colours and terrain change on each step, and sizes and the goal with the episode."""
    run, page = db.record(Changing, "random", episodes=2, seed=0, name="r"), either()
    cameras = [None, "aimed", "chase", "track", {"body": "pole", "azimuth": 200}, {"elevation": -60}]
    for number, camera in enumerate(cameras):
        episode, step = number % 2, number % 4
        named = camera if isinstance(camera, dict) else {"camera": camera or "environment"}
        show(page, f"run=r&episode={episode}&{urlencode(named)}", step)
        own = picture(page)
        assert difference(own, analysis.draw(run[episode], step, camera=camera, size=own.shape[1::-1])) < 2.5, camera
    before = picture(page)
    page.keyboard.press("ArrowRight")
    expect_step(page, step + 1)
    drawn = analysis.draw(run[episode], step + 1, camera=camera, size=own.shape[1::-1])
    assert difference(picture(page), drawn) < min(2.5, difference(before, drawn) / 1.5)


def test_an_endless_floor_and_unusual_lenses(db, visit):
    place = 'pos="0 -2 2.5" xyaxes="1 0 0 0 .8 .6"'
    lens = 'resolution="640 480" sensorsize=".04 .03" focal=".03 .025" principal=".005 .004"'
    xml = MODEL.replace('size="3 3 .1"', 'size="0 0 .1"').replace('texrepeat="4 4"', 'texrepeat="1 1"')
    xml = xml.replace("<site", f'<camera name="lens" {place} {lens}/><site').replace('mode="targetbody" ', "")
    xml = xml.replace("<light", '<light directional="true"')  # MuJoCo lights a floor only at a few points.
    episode = write(db, "r")[0]
    db.add_scene(episode, mujoco.MjModel.from_xml_string(xml), qpos=lambda one: np.zeros((len(one) + 1, 2)))
    page = visit()
    for step, camera in enumerate(["chase", "lens"]):
        show(page, f"run=r&episode=0&camera={camera}", step)
        own = picture(page)
        assert difference(own, analysis.draw(episode, step, camera=camera, size=own.shape[1::-1])) < 3, camera


def test_a_robot_that_walks_away_is_followed(db, visit):
    db.record("Hopper-v5", "random", seed=0, name="r")
    page = visit("run=r&episode=0")
    expect(page.locator(".scene option:checked")).to_have_text("track")
    page.get_by_text("Save video").click()
    expect(page.locator("#problem")).to_contain_text("install the extra mujoco and run rollbook video")
    expect(page.locator("#problem")).to_contain_text("--camera track")


def test_the_camera_is_part_of_the_address(db, visit_live):
    swinging(db)
    page = visit_live("run=arm&episode=0&step=50")
    expect_step(page, 50)
    page.get_by_label("Camera").select_option(label="front")
    page.wait_for_url("**camera=front")
    box = page.locator(".scene canvas").bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 100 + box["height"] / 8, box["y"] + 100)  # Its height is a whole turn.
    page.mouse.up()
    page.wait_for_url("**azimuth=**")
    assert float(fields(page)["azimuth"]) == pytest.approx(45, abs=1) and fields(page)["step"] == "50"
    dragged = picture(page)
    page.reload()
    expect_step(page, 50)
    assert dragged.any() and np.array_equal(picture(page), dragged)
    page.get_by_label("Camera").select_option(label="follow arm")
    page.wait_for_url("**step=50&body=arm")


def test_a_ghost(db, either):
    swinging(db)
    swinging(db, "low", steps=100, height=-2)
    page = either("run=arm&episode=0&run2=low&episode2=0&step=60&camera=front")
    expect_step(page, 60)
    assert not picture(page)[..., BLUE].any()
    page.get_by_label("Ghost").first.check()
    page.wait_for_url("**ghost=1")
    assert seen(page) == ball_at(60) and seen(page, BLUE) == ball_at(60, -2) and seen(page, pane=1) == ball_at(60, -2)
    page.keyboard.press("End")
    expect(page.locator(".scene .losses").first).to_have_text("no ghost at this step")
    expect(page.locator(".scene .absence").last).to_have_text("Ended at step 100")
    assert not picture(page)[..., BLUE].any()


def test_only_what_is_shown_is_loaded_and_an_asset_once(db, either, tmp_path):
    db.record("CartPole-v1", "random", seed=0, name="flat")
    swinging(db, steps=5000)
    for name in "ab":
        db.record("Hopper-v5", "random", seed=0, name=name)
    page = either("run=flat&episode=0")
    expect_step(page, 0)
    assert page.evaluate("typeof THREE") == "undefined"
    urls = requested(page)
    show(page, "run=arm&episode=0", 4000)
    assert [url.removesuffix(".js") for url in urls if url.startswith("scene-")] == ["scene-31"]
    show(page, "run=a&episode=0", 1)
    show(page, "run=b&episode=0&run2=a&episode2=0", 2)
    assert sum(url.startswith("asset-") for url in urls) == urls.count("three.min.js") == 1
    assert len(list(tmp_path.rglob("asset-*.js"))) == page.url.startswith("file:")


def test_a_report_leaves_out_the_middle_of_a_large_scene(db, visit, monkeypatch):
    monkeypatch.setattr("rollbook.analysis.web.player_files._MAX_SCENE_BYTES", 1)
    swinging(db, steps=400)
    page = visit("run=arm&episode=0&step=200&camera=front")
    expect(page.locator(".notes")).to_contain_text("The scene of steps 128 to 383 is left out")
    expect(page.locator(".scene .absence")).to_have_text("This step's scene is left out of the report")
    show(page, "run=arm&episode=0&camera=front", 390)
    assert seen(page) == ball_at(390)


def test_a_report_includes_an_episode_that_has_a_scene(db, visit):
    with db.writer("r") as writer:
        for total in range(7):
            writer.add_episode([0, 1], [0], [total], terminated=True, truncated=False)
    poses = [[[0, 0, 0, 1, 0, 0, 0]]] * 2
    db.add_scene(writer.run[1:3], mujoco.MjModel.from_xml_string(BALL), poses=lambda _: poses, bodies=["arm"])
    expect(visit("run=r&episode=1").locator(".pane .episode")).to_contain_text("episode 1 (worst with a scene)")


def test_without_webgl(db, visit):
    swinging(db)
    page = visit()
    page.evaluate("""() => {
      const real = HTMLCanvasElement.prototype.getContext;
      HTMLCanvasElement.prototype.getContext = function (kind) { return kind === "2d" ? real.call(this, kind) : null };
    }""")
    show(page, "run=arm&episode=0", 7)
    expect(page.locator(".scene .absence")).to_contain_text("needs WebGL")
    assert readout(page, "return so far") == ["7"]


def damage(db):
    swinging(db)
    [asset] = db.path.glob("runs/*/asset-*")
    asset.write_bytes(asset.read_bytes()[:-200] + bytes(200))
    return asset.name


def test_a_damaged_scene_leaves_the_charts(db, visit_live):
    name, page = damage(db), visit_live("run=arm&episode=0&step=7")
    expect(page.locator(".scene .absence")).to_contain_text(name)
    expect_step(page, 7)
    assert readout(page, "return so far") == ["7"]


def test_a_report_does_without_a_damaged_scene(db, visit):
    name = damage(db)
    with pytest.warns(rollbook.DataWarning, match=name):
        page = visit("run=arm&episode=0&step=7")
    expect(page.locator(".notes")).to_contain_text("The 3D view is left out")
    expect_step(page, 7)
    assert readout(page, "return so far") == ["7"]


def test_a_saved_video_needs_mujoco_and_has_the_shown_camera(db, visit_live, monkeypatch, tmp_path):
    swinging(db, steps=2)
    page, find_spec = visit_live("run=arm&episode=0&lookat=0,0,0&distance=9"), importlib.util.find_spec
    expect_step(page, 0)
    with monkeypatch.context() as without:
        without.setattr(drawing, "_process", drawing._process.__wrapped__)
        without.setattr(importlib.util, "find_spec", lambda name: None if name == "mujoco" else find_spec(name))
        page.get_by_text("Save video").click()
        expect(page.locator("#problem")).to_contain_text("mujoco")
    with page.expect_download(timeout=60_000) as download:
        page.get_by_text("Save video").click()
    download.value.save_as(tmp_path / "saved.mp4")
    views = [analysis.View({"lookat": [0, 0, 0], "distance": 9})]
    analysis.video(db.run("arm")[0], tmp_path / "own.mp4", panels=views)
    assert np.array_equal(pictures_in(tmp_path / "saved.mp4"), pictures_in(tmp_path / "own.mp4"))
