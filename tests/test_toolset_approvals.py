"""Nobody is asked to approve a toolset's call whose path cannot be used."""

from operators import NO, Operator, Person


def test_a_path_outside_the_allowed_folders_fails_before_anyone_is_asked(
    launch, workspace, tmp_path
):
    calls = [
        ("export", "filename", "part.step"),
        ("script", "save_to", "part.py"),
        ("render_view", "save_to", "part.png"),
        ("execute_file", "path", "part.py"),
        ("import_cad_file", "path", "part.step"),
        ("open_notebook", "path", "part.ipynb"),
    ]
    operator, person = Operator(tmp_path), Person(*[NO] * len(calls))
    operator.write(tools={tool: {"action": "require_approval"} for tool, _, _ in calls})
    (tmp_path / "allowed").mkdir()
    flags = ["--toolsets", "all", "--allowed-dir", tmp_path / "allowed", *operator.flags]
    agent = launch(*flags, mode="legacy", elicitation_callback=person)
    for tool, argument, name in calls:
        assert "--allowed-dir" in agent.error(tool, **{argument: str(tmp_path / name)}), tool
    assert not person.questions
    for tool, argument, name in calls:
        assert "declined" in agent.error(tool, **{argument: str(workspace / name)}), tool
