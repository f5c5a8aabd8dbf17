"""The kernel takes a few commands, of one version, and calls only functions that are marked."""


def test_a_snapshot_whose_kernel_has_another_version_is_refused(agent):
    agent.run("x = 1")
    agent.run("import takeback_kernel.main as main; main.VERSION = 99; x = 2")
    text = agent.crash()
    assert "takes version 99 of the commands, and this is version 1" in text
    assert agent.run("x") == "1"


def test_only_a_marked_function_can_be_called(agent):
    agent.run("from takeback_kernel.toolsets import find")
    assert agent.run("find('variables.overview').__name__") == "'overview'"
    assert "KeyError" in agent.fail("find('variables.describe')")


def test_a_toolsets_python_can_be_loaded_again_into_a_running_kernel(agent):
    agent.run(
        "from takeback_kernel.toolsets import find, load\n"
        "def release(number):\n"
        "    tools = 'from takeback_kernel.toolsets import command\\nfrom . import N\\n'\n"
        "    tools += '@command\\ndef version(): return N'\n"
        "    load({'takeback_demo/__init__.py': f'N = {number}', 'takeback_demo/tools.py': tools})\n"
        "    return find('takeback_demo.tools.version')()"
    )
    assert agent.run("release(1), release(2)") == "(1, 2)"
