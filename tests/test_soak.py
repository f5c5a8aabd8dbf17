"""A short run of the soak in bench/soak.py."""

from random import Random

from bench.background import FLAGS, BackgroundWalk
from bench.soak import soak


def test_nothing_grows_over_thousands_of_mixed_calls(launch, automatic_saves, tmp_path):
    agent = launch(*FLAGS, "--session-store", tmp_path / "store")
    looks = []
    # Each look comes after a save, whether or not an automatic one was due.
    agent.ok("save_session", name="soak")
    for look in soak(BackgroundWalk(agent, Random(1), slow_faults=2), 3000, 3):
        looks.append(look)
        agent.ok("save_session", name="soak")
    early, _, late = looks
    assert late[:2] == early[:2]
    assert late[3] < early[3] * 1.15
