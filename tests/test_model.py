"""Random sequences of calls, checked against a simple model."""

import random
from functools import partial

import pytest
from file_walk import FileWalk
from long_walk import LongWalk

from bench.background import FLAGS, KINDS, QUICK_FAULTS, SLOW_FAULTS, BackgroundWalk
from bench.model import Walk


@pytest.mark.parametrize("seed", range(4))
def test_the_session_always_agrees_with_the_model(agent, seed):
    walk = Walk(agent, random.Random(seed))
    for _ in range(250):
        walk.step()
    assert len(walk.counts) >= 10


@pytest.mark.parametrize("kind", KINDS)
def test_background_work_is_never_repeated_and_costs_no_cell(launch, kind):
    walk = BackgroundWalk(launch(*FLAGS), random.Random(kind))
    for deed in (*QUICK_FAULTS, *SLOW_FAULTS):
        walk.do(partial(walk.start_writer, kind=kind))
        walk.do(partial(walk.fault, kind=kind, deed=deed))
        for _ in range(25):
            walk.step()
    assert walk.effects


@pytest.mark.parametrize("seed", range(4))
def test_the_workspace_always_matches_the_model_byte_for_byte(agent, workspace, seed):
    walk = FileWalk(agent, random.Random(seed), workspace)
    for _ in range(250):
        walk.step()
    assert len(walk.operations) >= 18


@pytest.mark.parametrize("seed", range(2))
def test_each_line_of_a_cell_that_runs_on_arrives_exactly_once(agent, workspace, seed):
    walk = LongWalk(agent, random.Random(seed), workspace)
    while walk.counts.total() < 50 or not walk.has_tried_everything():
        walk.step()
