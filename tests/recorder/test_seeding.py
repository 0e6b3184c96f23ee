"""CUDA's generators, which appear only when CUDA starts."""

import pytest
import torch

import rollbook
from support import Counter, python


def test_a_generator_that_appears_during_a_recording_is_seeded_and_then_restored(db, monkeypatch):
    generator = torch.Generator().manual_seed(123)

    def policy(observation):
        monkeypatch.setattr(torch.cuda, "default_generators", (generator,))  # As starting CUDA does.
        return rollbook.Decision(0, draw=torch.rand((), generator=generator))

    run = db.record(Counter, policy, episodes=2, seed=5)
    assert run[1]["draw"][0] == torch.rand((), generator=torch.Generator().manual_seed(6))
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(123).get_state())

    torch.rand(3, generator=generator)
    before = generator.get_state()
    db.record(Counter, policy, seed=5)
    assert torch.equal(generator.get_state(), before)


@pytest.mark.cuda(real=True)
def test_cuda_keeps_the_users_seed_if_it_starts_during_a_recording(tmp_path):
    script = """
import rollbook, torch
torch.manual_seed(123)
policy = lambda observation: int(torch.rand((), device="cuda") > 0.5)
rollbook.open("lab").record("CartPole-v1", policy, episodes=3, seed=0)
after = torch.rand(4, device="cuda")
torch.manual_seed(123)
print(torch.equal(after, torch.rand(4, device="cuda")))
"""
    assert python("-c", script, cwd=tmp_path).stdout == "True\n"
