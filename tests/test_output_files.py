"""The files under `/app/.takeback` that hold long output and images."""

import os
import re

import pytest

SHOW_IMAGE = "display({'image/svg+xml': '<svg/>'}, raw=True)"


def saved(workspace):
    return sorted([*workspace.glob(".takeback/output-*"), *workspace.glob(".takeback/image-*")])


@pytest.mark.parametrize(
    "block",
    ["os.mkfifo('.takeback')", "open('.takeback', 'w').close()", "os.symlink('/tmp', '.takeback')"],
)
def test_something_in_the_folders_place_costs_only_the_saved_copy(agent, block):
    clear = "import os, shutil; kept = 1; shutil.rmtree('.takeback', ignore_errors=True)"
    text = agent.run(f"{clear}; {block}; print('a' * 50000); {SHOW_IMAGE}")
    assert "The rest could not be saved: /app/.takeback is not a folder" in text
    assert "[Image not saved: " in text
    agent.crash()
    assert "All of the output is in" in agent.run(
        "os.remove('.takeback'); print('a' * 50000 * kept)"
    )


def test_the_oldest_files_make_room_and_the_users_stay(agent, workspace):
    folder = workspace / ".takeback"
    (folder / "set-aside").mkdir(parents=True, exist_ok=True)
    users = [folder / "set-aside/output-00000000.txt", folder / "output-notes.txt"]
    earlier = [folder / f"output-{number:08x}.txt" for number in range(20)]
    for age, path in enumerate(users + earlier):
        with path.open("wb") as file:
            file.truncate(16 << 20)
        os.utime(path, (age, age))

    path = re.search(r"is in /app/(\S+) …", agent.run("print('a' * 50000)"))[1]
    assert (workspace / path).read_text() == "a" * 50000
    assert [each for each in earlier if each.exists()] == earlier[-7:]
    assert all(each.exists() for each in users)


def test_what_was_cleared_leaves_no_file(agent, workspace):
    text = agent.run(
        "from IPython.display import clear_output\n"
        f"for n in range(210): clear_output(); print(n % 10 * 'x' * 10000); {SHOW_IMAGE}"
    )
    named = sorted(workspace / path for path in re.findall(r"/app/(\.takeback/[\w.-]+)", text))
    assert len(named) == 2 and saved(workspace) == named
