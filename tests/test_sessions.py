"""Handles, what a restore says that it leaves out, and the sandbox's lines in the server's log."""

from conftest import eventually


def test_a_restore_of_files_names_the_binds_that_it_does_not_cover(launch, tmp_path):
    data, reference, inner = (tmp_path / name for name in ("data", "reference", "inner"))
    for folder in (data, reference, inner):
        folder.mkdir()
        (folder / "a.csv").write_text("1")
    binds = [f"{data}:/data", f"{reference}:/reference:ro", f"{inner}:inner"]
    agent = launch(*(f"--container-bind={bind}" for bind in binds))
    uncovered = "Any change in these binds (--container-bind) stays: /data."
    agent.run("import os")
    agent.ok("save_snapshot", name="before")

    agent.run("os.remove('/data/a.csv'); os.remove('inner/a.csv')")
    assert agent.ok("undo", files=True).text.endswith(uncovered)
    assert not (data / "a.csv").exists() and (inner / "a.csv").read_text() == "1"
    assert agent.ok("restore_snapshot", name="before", files=True).text.endswith(uncovered)
    assert agent.fail("1 / 0", on_error="rollback_files").endswith(uncovered)
    assert "/data" not in agent.ok("undo").text


def test_a_branch_is_lost_with_its_sandbox_and_so_is_a_call_that_waited_in_it(agent, workspace):
    branch = agent.ok("fork_session").json["session"]
    code = "open('started', 'w').close(); __import__('time').sleep(100)"
    running = agent.start("execute_ipython_cell", code=code, session=branch)
    eventually((workspace / "started").exists)
    waiting = agent.start("execute_ipython_cell", code="open('ran', 'w')", session=branch)
    [supervisor] = agent.find(lambda each: each.cmdline()[1:2] == ["supervisor"])
    supervisor.kill()

    assert "The sandbox has ended" in running.result().text
    assert f"The branch '{branch}' went with its sandbox" in waiting.result().text
    assert agent.ok("session_state").json["sessions"] == ["default"]
    assert not (workspace / "ran").exists()


def test_branches_are_listed_in_the_order_in_which_they_were_made(agent):
    branches = [agent.ok("fork_session").json["session"] for _ in range(11)]
    agent.ok("close_session", session=branches.pop(3))
    assert agent.ok("session_state").json["sessions"] == ["default", *branches]


def test_the_sandbox_traces_to_the_servers_log(capfd, launch):
    agent, log = launch(environment={"TAKEBACK_LOG": "takeback=debug"}), []
    agent.crash()
    eventually(lambda: log.append(capfd.readouterr().err) or "Restored the state" in "".join(log))
    [line] = [line for line in "".join(log).splitlines() if "Restored the state" in line]
    assert " DEBUG Sandbox " in line
