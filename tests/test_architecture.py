"""The host and the guest share only the wire, and no modules import each other in a circle."""

import json
import subprocess
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest
from rust_modules import imports_between_siblings

from bench.client import ROOT

CRATES = ROOT / "crates"
# The binary and the fuzzer, which are not named here, link both sides.
MAY_DEPEND_ON = {
    "host": {"host", "wire", "shared"},
    "guest": {"guest", "wire", "shared"},
    "wire": {"shared"},
    "shared": set(),
}


def side(path):
    return Path(path).relative_to(CRATES).parts[0]


def test_no_host_crate_depends_on_a_guest_crate_nor_the_reverse():
    command = ["cargo", "metadata", "--no-deps", "--offline", "--format-version=1"]
    packages = json.loads(subprocess.check_output(command, cwd=ROOT))["packages"]
    assert {side(each["manifest_path"]) for each in packages} == {
        *MAY_DEPEND_ON,
        "takeback",
        "fuzz",
    }
    crossings = [
        (package["name"], dependency["name"])
        for package in packages
        if (allowed := MAY_DEPEND_ON.get(side(package["manifest_path"]))) is not None
        for dependency in package["dependencies"]
        if "path" in dependency and side(dependency["path"]) not in allowed
    ]
    assert crossings == []


def circle(source):
    try:
        TopologicalSorter(imports_between_siblings(source)).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


@pytest.mark.parametrize(
    "manifest", sorted(CRATES.rglob("Cargo.toml")), ids=lambda path: path.parent.name
)
def test_no_modules_import_each_other_in_a_circle(manifest):
    assert " uses ".join(circle(manifest.parent / "src")) == ""


def test_a_circle_is_found_through_a_part_and_a_public_name(tmp_path):
    (tmp_path / "b").mkdir()
    (tmp_path / "lib.rs").write_text("mod a;\nmod b;\npub use a::{First, Second};")
    (tmp_path / "a.rs").write_text("use crate::{b::{self, Third}};")
    (tmp_path / "b/mod.rs").write_text("mod part;")
    (tmp_path / "b/part.rs").write_text("use std::fs; // use crate::First;")
    assert circle(tmp_path) == []
    (tmp_path / "b/part.rs").write_text("fn f(_: crate::Second) {}")
    assert set(circle(tmp_path)) == {"a", "b"}
