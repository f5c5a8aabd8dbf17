"""A short run of the soak in bench/soak.py."""

from random import Random

from bench.background import FLAGS, BackgroundWalk
from bench.soak import soak


def test_nothing_grows_over_thousands_of_mixed_calls(launch):
    early, _, late = soak(BackgroundWalk(launch(*FLAGS), Random(1), slow_faults=2), 3000, 3)
    assert late[:2] == early[:2]
    assert late[3] < early[3] * 1.15
