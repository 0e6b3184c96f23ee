"""What renderers return is drawn as it was meant, and a panel's options are used or warned of."""

import weakref

import numpy as np
import pytest

import rollbook
from rollbook.analysis import Line, Mask, Picture
from rollbook.analysis.rendering.images import ImageColumn
from rollbook.analysis.rendering.montage import Montage, make_painters
from rollbook.analysis.rendering.panels import bind_panels
from support import write


def image(grey, corner, shape=(12, 16, 3), dtype=np.float32):
    pixels = np.full(shape, grey, dtype)
    pixels.flat[0] = corner
    return pixels


def drawn(db, column, pixels):
    episode = write(db, column, **{column: lambda n: [pixels] * (n + 1)})[0]
    return ImageColumn(episode, Picture(column)).rgb(1)


@pytest.mark.parametrize(
    "frame",
    [
        *(image(0.5, corner) for corner in (1.02, 1.7, 100, -0.01, -3, np.nan, np.inf)),
        *(image(128, corner) for corner in (255, 260, -2, 4000)),
        image(0.5, 1.02, dtype=np.float16),
        image(0.5, 1.02, (12, 16)),
        image(0.5, 1.02, (1, 12, 16, 3)),
        image(0.5, 1.02, (1, 3, 12, 16)),
        image(0.5, 1.02, (3, 12, 16)),
        image(128, 0, (4, 12, 16), np.uint8),
        image(128, 0, (12, 16, 4), np.uint8),
        np.dstack([image(0.5, 1.02), np.full((12, 16), 255, np.float32)]),
        image(128 * 257, 128 * 257, dtype=np.uint16),
        image(128 * 257, 65535, (12, 16), np.uint16),
        image(128, 255, dtype=np.uint16),
    ],
)
def test_a_grey_frame_is_grey(db, frame):
    picture = drawn(db, "frame", frame)
    assert picture.shape == (12, 16, 3) and (picture[1:] == 128).all()


def test_a_small_sprite_on_black_keeps_its_shade(db):
    assert drawn(db, "frame", image(0, 100))[0, 0].tolist() == [100, 0, 0]


@pytest.mark.parametrize(
    ("grey", "corner", "shade"), [(0.5, 1.02, 128), (0.5, -0.01, 128), (1, 2, 0), (0.01, -0.01, 255)]
)
def test_an_observation_is_clipped_only_where_it_overshoots_a_little(db, grey, corner, shade):
    assert (drawn(db, "observation", image(grey, corner))[1:] == shade).all()


def test_an_option_of_a_panel_is_used_or_warned_of(db):
    episode = write(db, frame=lambda n: np.zeros((n + 1, 8, 8, 3), np.uint8))[0]
    with pytest.warns(rollbook.DataWarning, match="cmap has no effect on frame"):
        Montage(episode, Picture("frame", cmap="jet"))
    with pytest.warns(rollbook.DataWarning, match="cmap has no effect on a Mask"):
        Mask(style="masked", cmap="gray")
    with pytest.warns(rollbook.DataWarning, match="makes no use of 'size'"):
        Mask(over=Picture("frame", size=(9, 9)))
    one, other = (Montage(episode, Line("reward", labels=[label])).picture(1) for label in "ab")
    assert (one != other).any()


def test_the_last_image_stands_in_faded_for_an_absent_final_observation(db):
    with db.writer("robot") as writer:
        for steps in (2, 4):
            cameras = [*(np.full((40, 40, 3), 30 * t, np.uint8) for t in range(steps)), None]
            writer.add_episode(cameras, np.zeros(steps), None, terminated=False, truncated=False)
    for start, shades in ((None, [0, 30, 180, 180, 180]), (3, [180, 180])):
        montage = Montage(writer.run, None, start=start)
        assert [montage.picture(number)[200, 200, 2] for number in range(len(montage))] == shades
    [[painter]] = make_painters([bind_panels(writer.run[0], "observation")], [range(3)], None)
    assert [painter.has_own_row(t) for t in range(3)] == [True, True, False]
    area = np.full((*painter.size[::-1], 3), 255, np.uint8)
    painter.paint(area, 2)
    assert area.min() < 100  # Only the words that say so are this dark.


@pytest.mark.parametrize(("limit", "ends"), [({"vmin": 2}, (2, 2.5)), ({"vmax": -1}, (-1.5, -1))])
def test_one_limit_beyond_all_values_does_not_turn_a_line_chart_over(db, limit, ends):
    bound = bind_panels(write(db, reward=np.ones)[0], Line("reward", **limit))
    [[painter]] = make_painters([bound], [range(3)], None)
    assert painter._figure.axes[0].get_ylim() == ends


@pytest.mark.parametrize("panel", [Line("reward", vmin="0"), Picture("frame", vmax="1")])
def test_limits_that_are_not_numbers_are_refused(db, panel):
    with pytest.raises(rollbook.Error, match="vmin and vmax must be numbers"):
        Montage(write(db, frame=lambda n: np.zeros((n + 1, 8, 8, 3), np.uint8))[0], panel)


def test_a_column_frees_its_images_without_the_garbage_collector(db):
    episode = write(db, frame=lambda n: np.zeros((n + 1, 8, 8, 3), np.uint8))[0]
    (column := ImageColumn(episode, Picture("frame"))).rgb(0)
    alive = weakref.ref(column)
    del column
    assert alive() is None
