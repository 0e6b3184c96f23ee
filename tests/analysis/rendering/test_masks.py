"""Mask panels, image layouts and snapshots."""

import tracemalloc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from matplotlib import colormaps
from PIL import Image

import rollbook
from rollbook import analysis
from rollbook.analysis import Mask, Picture
from rollbook.analysis.rendering.montage import Montage
from support import Scripted, write

RNG = np.random.default_rng(0)
IMAGES = RNG.random((4, 120, 160, 3), np.float32)
MASKS = RNG.random((3, 120, 160), np.float32)


def snapshot_pixels(episode, folder, *panels, **options):
    paths = analysis.snapshots(episode, folder, every=1, panels=panels, overwrite=True, **options)
    return [np.asarray(Image.open(path)).astype(int) for path in paths]


def episode_of(db, observations, masks=MASKS, name="run"):
    return write(db, name, (len(observations) - 1,), observation=lambda _: observations, mask=lambda _: masks)[0]


def expected_pixels(style, image, mask):
    """The definition of each mask style, in double precision, from 0 to 255."""
    masked = image * mask[..., None]
    if style == "masked":
        return 255 * masked
    heat = mask if style == "overlay" else 0.299 * masked[..., 0] + 0.587 * masked[..., 1] + 0.114 * masked[..., 2]
    return 255 * (0.5 * colormaps["jet"](np.rint(heat * 255).astype(int))[..., :3] + 0.5 * image)


@pytest.mark.parametrize("style", ["overlay", "masked", "attention"])
@pytest.mark.parametrize("form", ["float chw", "float hwc", "uint8 chw", "uint8 hwc", "float 255", "grey", "stack"])
def test_mask_panels_are_as_defined(db, tmp_path, style, form):
    grey = np.rint(IMAGES[..., 0] * 255).astype(np.uint8)
    shown = grey[..., None].repeat(3, -1) / 255 if form in ("grey", "stack") else np.rint(IMAGES * 255.0) / 255
    in_bytes = np.rint(shown * 255).astype(np.uint8)
    stored = {
        "float chw": shown.transpose(0, 3, 1, 2).astype(np.float32),
        "float hwc": shown,
        "uint8 chw": in_bytes.transpose(0, 3, 1, 2),
        "uint8 hwc": in_bytes,
        "float 255": in_bytes.astype(np.float32),
        "grey": grey,
        "stack": np.stack([grey[np.arange(t - 3, t + 1).clip(0)] for t in range(4)]),
    }[form]
    pictures = snapshot_pixels(episode_of(db, stored), tmp_path / "out", style)
    assert len(pictures) == 3
    for picture, image, mask in zip(pictures, shown, MASKS, strict=False):
        error = np.abs(picture - expected_pixels(style, image, mask.astype(np.float64)))
        # Single precision may tip a value into the next of the 256 colours.
        assert error.max() < 3 and (error > 0.501).mean() < 1e-3


def test_known_colours(db, tmp_path):
    masks = np.float32([0, 1, 0.5])[:, None, None] * np.ones((2, 2))
    episode = episode_of(db, np.zeros((4, 20, 30, 3), np.uint8) + np.uint8([200, 0, 0]), masks)
    assert [tuple(p[5, 5]) for p in snapshot_pixels(episode, tmp_path / "a", "masked")] == [
        (0, 0, 0),
        (200, 0, 0),
        (100, 0, 0),
    ]
    # JET runs from half blue to half red.
    assert [tuple(p[5, 5]) for p in snapshot_pixels(episode, tmp_path / "b", "overlay")[:2]] == [
        (100, 0, 64),
        (164, 0, 0),
    ]


@pytest.mark.parametrize("shape", [(2, 4), (1, 6, 8), (6, 8, 1), (240, 320), (3, 120, 160)])
@pytest.mark.parametrize(("dtype", "peak"), [(np.float16, 1), (bool, 1), (np.uint8, 1), (np.uint8, 255), (float, 7.5)])
def test_masks_of_any_resolution_and_range_land_on_their_own_corner(db, tmp_path, shape, dtype, peak):
    height, width = shape[:2] if shape[-1] == 1 else shape[-2:]
    corner = np.zeros((height, width))
    corner[: height // 2, width // 2 :] = peak
    masks = np.broadcast_to(corner.reshape(shape) if 1 in shape else corner, (1, *shape)).astype(dtype)
    [picture] = snapshot_pixels(episode_of(db, np.ones((2, 3, 120, 160)), masks), tmp_path / "out", "masked")
    assert picture.shape == (120, 160, 3)
    assert (picture[:29, 101:] == 255).all() and not picture[91:].any() and not picture[:, :59].any()


def test_the_last_picture_repeats_the_last_pair_and_an_absent_mask_is_no_zero(db):
    observations = np.arange(4, dtype=np.uint8)[:, None, None] * np.full((40, 40), 50, np.uint8) + 50
    montage = Montage(episode_of(db, observations, [np.ones((2, 2)), None, np.ones((2, 2))]), ["masked"])
    assert [montage.picture(t)[-200, 200].tolist() for t in range(4)] == [
        [50] * 3,
        [246, 236, 212],
        [150] * 3,
        [150] * 3,
    ]


def test_options_choose_the_mask_the_image_and_the_ranges(db, tmp_path):
    heads = np.ones((3, 2, 5, 5)) * np.reshape([0.01, 0.03], (2, 1, 1))
    episode = episode_of(db, np.zeros((4, 20, 20)), heads)
    over = Picture("observation", vmin=-4, vmax=1)
    panels = [Mask(column, style="masked", over=over, vmax=0.04) for column in ("mask[0]", "mask[mean]")]
    panels.append(Mask(lambda e: e["mask"][:, 1], style="masked", over=np.ones((3, 8, 8)), vmax=0.05))
    assert [picture[3, 3, 0] for picture in snapshot_pixels(episode, tmp_path / "out", *panels)[:3]] == [51, 102, 153]


def test_a_column_named_attention_is_drawn_where_there_is_no_mask(db, tmp_path):
    episode = write(db, attention=lambda n: np.full((n, 40, 40), 0.2))[0]
    assert (snapshot_pixels(episode, tmp_path / "out", "attention")[0] == 51).all()


@pytest.mark.parametrize("depth", [2, 3, 4, 6])
@pytest.mark.parametrize("last", [False, True])
def test_a_stack_is_known_by_its_frames_shifting(db, tmp_path, depth, last):
    frames = RNG.integers(0, 256, (3 + depth, 20, 30), np.uint8)
    stacks = np.stack([np.moveaxis(frames[t : t + depth], 0, -1 if last else 0) for t in range(4)])
    pictures = snapshot_pixels(episode_of(db, stacks), tmp_path / "out", "observation")
    assert np.array_equal(pictures, frames[depth - 1 : -1, ..., None].repeat(3, -1))


@pytest.mark.parametrize("shape", [(4, 20, 30), (20, 30, 4), (2, 20, 30), (12, 20, 30), (3, 3, 3), (8, 8, 8)])
def test_an_ambiguous_layout_is_asked_for(db, tmp_path, shape):
    observations = RNG.integers(0, 256, (4, *shape), np.uint8)
    episode = episode_of(db, observations)
    for panel in ("observation", "overlay"):
        with pytest.raises(rollbook.Error, match=r"Say so with layout= \(--layout\)"):
            snapshot_pixels(episode, tmp_path / "out", panel)
    assert not (tmp_path / "out").exists()
    assert np.array_equal(
        snapshot_pixels(episode, tmp_path / "out", "observation", layout="shw")[1][..., 0], observations[1, -1]
    )


def test_three_stacked_frames_are_never_taken_for_colours(db, tmp_path):
    frames = list(RNG.integers(0, 256, (6, 20, 30), np.uint8))

    def stacked():
        env = Scripted(frames, observation_space=spaces.Box(0, 255, (20, 30), np.uint8))
        return gym.wrappers.FrameStackObservation(env, 3)

    plain = db.record(stacked, "random")[0]
    assert np.array_equal(snapshot_pixels(plain, tmp_path / "out", "observation")[4][..., 2], frames[4])
    noisy = gym.wrappers.TransformObservation(stacked(), lambda x: x ^ RNG.integers(0, 2, x.shape, np.uint8), None)
    newest_first = episode_of(db, plain["observation"][:, ::-1], None)
    for episode in (db.record(noisy, "random")[0], newest_first):
        with pytest.raises(rollbook.Error, match="cannot tell which axes"):
            snapshot_pixels(episode, tmp_path / "out", "observation")
    assert np.array_equal(snapshot_pixels(newest_first, tmp_path / "out", "observation[0]")[4][..., 2], frames[4])


def test_snapshots_every_25th_step(db, tmp_path):
    observations = np.arange(101, dtype=np.uint8)[:, None, None, None] * np.ones((3, 12, 16), np.uint8)
    episode = episode_of(db, observations, np.full((100, 3, 4), 0.2), "ppo")
    paths = analysis.snapshots(episode, tmp_path / "out")
    kinds = ("observation", "mask", "masked", "attention")
    assert [p.name for p in paths] == [f"ppo-episode0-step{t:03}-{kind}.png" for t in (0, 25, 50, 75) for kind in kinds]
    assert sorted(paths) == sorted((tmp_path / "out").iterdir())
    observation, mask, masked, _ = (np.asarray(Image.open(path)) for path in paths[-4:])
    assert (observation.shape, mask.shape) == ((12, 16, 3), (3, 4, 3))
    assert (observation == 75).all() and (mask == 51).all() and (masked == 15).all()

    for path in paths[:-1]:
        path.unlink()
    with pytest.raises(rollbook.Error, match="already exists"):
        analysis.snapshots(episode, tmp_path / "out")
    assert list((tmp_path / "out").iterdir()) == paths[-1:]


def test_snapshots_of_charts_and_of_panels_that_share_a_name(db, tmp_path):
    panels = ["reward", lambda e: e["reward"], Picture("mask", size=(80, 50)), "mask"]
    paths = analysis.snapshots(episode_of(db, IMAGES), tmp_path / "out", panels=panels)
    assert [path.stem.split("step0-")[1] for path in paths] == ["reward", "panel-1", "mask-2", "mask-3"]
    assert [Image.open(path).size for path in paths] == [(600, 400), (600, 400), (80, 50), (160, 120)]


def test_masks_stream_from_disk(db, tmp_path):
    def rows(count, shape):
        return (np.full(shape, t / 800, np.float32) for t in range(count))

    run = write(
        db, lengths=(3, 800), observation=lambda n: rows(n + 1, (3, 120, 160)), mask=lambda n: rows(n, (120, 160))
    )
    panels = [Mask(style="attention", size=(160, 120))]
    analysis.video(run[0], tmp_path / "warm.mp4", panels=panels)
    tracemalloc.start()
    analysis.video(run[1], tmp_path / "v.mp4", panels=panels)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 800 * 4 * 120 * 160 * 4 / 3  # It varies by a chunk or two from run to run.


@pytest.mark.parametrize(
    ("masks", "options", "message"),
    [
        (None, {"panels": ["overlay"]}, "has no mask. Record one"),
        (np.ones((3, 9)), {"panels": ["overlay"]}, "no map of an image"),
        (np.ones((3, 2, 9, 9)), {"panels": ["masked"]}, r"mask\[mean\]"),
        (MASKS, {"layout": "rgb"}, "layout must be one of"),
        (MASKS, {"layout": "chw"}, "does not fit observation"),
        (MASKS, {"every": 0}, "every must be"),
    ],
)
def test_mistakes(db, tmp_path, masks, options, message):
    with pytest.raises(rollbook.Error, match=message):
        analysis.snapshots(episode_of(db, IMAGES, masks), tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    with pytest.raises(rollbook.Error, match="style must be"):
        Mask(style="jet")


def test_default_snapshots_need_an_image_under_the_mask(db, tmp_path):
    episode = write(db, mask=lambda n: np.ones((n, 4, 6)))[0]
    assert [path.name for path in analysis.snapshots(episode, tmp_path)] == ["run-episode0-step0-reward.png"]
