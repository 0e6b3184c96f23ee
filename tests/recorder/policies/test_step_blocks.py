import numpy as np
import pytest
import torch

from rollbook.recorder.policies import step_blocks
from rollbook.recorder.policies.device_transfer import as_kind_of, snapshot, to_host
from rollbook.recorder.policies.step_blocks import StepBlocks
from support import assert_same

KINDS = ["numpy", "cpu", "jax", pytest.param("cuda", marks=pytest.mark.cuda)]


def array_of(kind, values):
    if kind == "jax":
        return pytest.importorskip("jax.numpy").array(values)
    return np.array(values) if kind == "numpy" else torch.tensor(values, device=kind)


def spoil(array):
    """Do what a simulator may do to an array that it has returned."""
    if hasattr(array, "delete"):
        array.delete()
    else:
        array[...] = 0


def gather(steps, **options):
    stored = []
    blocks = StepBlocks(lambda block, count: stored.append((block, count)), **options)
    for step in steps:
        blocks.add(step)
    blocks.flush()
    return [block for block, _ in stored], [count for _, count in stored]


@pytest.mark.parametrize("kind", KINDS)
def test_blocks_hold_the_steps_as_they_were_when_added(kind):
    seen = np.random.default_rng(0).normal(size=(7, 3, 2)).astype(np.float32)

    def steps():
        for t, row in enumerate(seen):
            observation, done, names = array_of(kind, row), array_of(kind, row[:, 0] > 0), [t, "b", "c"]
            yield {"seen": {"x": observation}, "pair": (done, np.int8(t)), "none": None, "names": names}
            spoil(observation), spoil(done), names.clear()

    blocks, counts = gather(steps(), max_steps=3)
    assert counts == [3, 3, 1] and all(block["none"] is None for block in blocks)
    assert_same(np.concatenate([block["seen"]["x"] for block in blocks]), seen)
    assert_same(np.concatenate([block["pair"][0] for block in blocks]), seen[..., 0] > 0)
    assert_same(np.concatenate([block["pair"][1] for block in blocks]), np.arange(7, dtype=np.int8))
    assert [row for block in blocks for row in block["names"]] == [[t, "b", "c"] for t in range(7)]


def test_a_change_of_key_shape_or_dtype_starts_a_block():
    one = torch.ones(2)
    steps = [{"a": one}, {"a": one}, {"a": one, "b": one}, {"a": one.double() / 3}, {"a": one.double()[:1]}]
    blocks, counts = gather(steps)
    assert counts == [2, 1, 1, 1] and blocks[2]["a"].tolist() == [[1 / 3] * 2] and blocks[3]["a"].shape == (1, 1)


def test_a_block_is_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(step_blocks, "_BLOCK_BYTES", 64)
    assert gather([np.zeros(4)] * 5)[1] == [2, 2, 1]


def test_gradients_inference_mode_and_bfloat16():
    def steps():
        with torch.inference_mode():
            yield torch.tensor([1.5], dtype=torch.bfloat16)
        yield torch.tensor([2.5], dtype=torch.bfloat16, requires_grad=True)

    assert_same(gather(steps())[0], [np.float32([[1.5], [2.5]])])


def test_jax_keys_bfloat16_and_weak_types():
    jax = pytest.importorskip("jax")
    step = jax.random.key(7), jax.numpy.array([1.5], "bfloat16"), jax.numpy.asarray(2.0)
    [(keys, halves, weak)], _ = gather([step] * 2)
    assert keys.tolist() == [[0, 7]] * 2 and weak.tolist() == [2, 2]
    assert_same(halves, np.float32([[1.5]] * 2))


def test_the_host_waits_only_when_it_is_two_blocks_ahead(monkeypatch):
    monkeypatch.setattr(step_blocks._TorchColumns, "has_arrived", lambda self: False)
    stored = []
    blocks = StepBlocks(lambda block, count: stored.extend(block.tolist()), max_steps=2)
    for t in range(7):
        blocks.add(torch.tensor(t))
        assert stored == ([] if t < 5 else [0, 1])
    blocks.flush()
    assert stored == list(range(7))


@pytest.mark.parametrize("target", KINDS)
@pytest.mark.parametrize("source", KINDS)
def test_arrays_change_kind_and_keep_their_values(source, target):
    values, example = np.float32([[1, 2], [3, 4]]), array_of(target, [0])
    original = array_of(source, values)
    kept = snapshot({"a": (original,)})
    spoil(original)
    converted = as_kind_of(kept, example)
    assert type(converted["a"][0]) is type(example)
    assert getattr(converted["a"][0], "device", None) == getattr(example, "device", None)
    assert_same(to_host(converted)["a"][0], values)
