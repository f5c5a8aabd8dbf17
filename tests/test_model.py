"""Random sequences of calls, checked against a simple model."""

import random

import pytest
from file_walk import FileWalk

from bench.model import Walk


@pytest.mark.parametrize("seed", range(4))
def test_the_session_always_agrees_with_the_model(agent, seed):
    walk = Walk(agent, random.Random(seed))
    for _ in range(250):
        walk.step()
    assert len(walk.counts) >= 10


@pytest.mark.parametrize("seed", range(4))
def test_the_workspace_always_matches_the_model_byte_for_byte(agent, workspace, seed):
    walk = FileWalk(agent, random.Random(seed), workspace)
    for _ in range(250):
        walk.step()
    assert len(walk.operations) >= 18
