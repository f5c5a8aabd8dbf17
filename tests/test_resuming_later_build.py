"""A save opens in a later build, whose kernel is not the one inside the save."""

from conftest import BINARY
from resuming import server

# The kernel's Python is inside the binary as text, so a change of the same length needs no compiler.
CHANGES = {
    b"nobody can type here": b"no one can type here",
    b"take_over_standard_streams": b"take_over_standard_outputs",
    b"count_writes()": b"tally_writes()",
}


def write_build(path, changes):
    program = BINARY.read_bytes()
    for old, new in changes.items():
        assert old in program and len(old) == len(new)
        program = program.replace(old, new)
    path.parent.mkdir()
    path.write_bytes(program)
    path.chmod(0o755)
    return path


def test_a_later_build_resumes_a_save_and_saves_it_again(tmp_path):
    earlier = write_build(tmp_path / "earlier/takeback", {})
    later = write_build(tmp_path / "later/takeback", CHANGES)
    store = tmp_path / "store"
    with server(store, program=earlier) as agent:
        assert "nobody can type" in agent.fail("input()")
        agent.run("from concurrent.futures import ThreadPoolExecutor\npool = ThreadPoolExecutor(2)")
        agent.run("numbers = iter(range(9)); first = pool.submit(next, numbers).result()")
        agent.ok("save_snapshot", name="first")
        agent.ok("save_session", name="old")
    earlier.unlink()

    take = "pool.submit(next, numbers).result()"
    with server(store, program=later) as agent:
        assert "no one can type" in agent.fail("input()")
        agent.ok("resume_session", name="old")
        assert "nobody can type" in agent.fail("input()")
        agent.crash(take)
        assert agent.run(f"second = {take}; second") == "1"
        assert "+ second" in agent.ok("diff_snapshot", snapshot_a="first").text
        assert "numbers" in agent.ok("session_state").json["variables"]
        agent.ok("save_session", name="new")
        agent.ok("undo")
        assert agent.run(take) == "1"
    with server(store, program=later) as agent:
        agent.ok("resume_session", name="new")
        assert agent.run(take) == "2"
