"""A short run of the soak in bench/soak.py."""

from random import Random

from bench.model import Walk
from bench.soak import soak


def test_nothing_grows_over_thousands_of_mixed_calls(agent):
    early, _, late = soak(Walk(agent, Random(1), slow_faults=3), 3000, 3)
    assert late[:2] == early[:2]
    assert late[3] < early[3] * 1.15
