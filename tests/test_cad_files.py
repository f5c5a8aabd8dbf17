"""Export, import, scripts in files, and the part library."""

import re
import shutil
import zipfile
from math import pi

import pytest
import trimesh
from pytest import approx

PLATE = "show(Box(40, 20, 10) - Cylinder(3, 10), 'plate')"
PLATE_VOLUME = 8000 - 90 * pi
SHIM = """from build123d import Box
PART_INFO = {
    "description": "A thin Shim, ø free",
    "tags": ["packing"],
    "parameters": {"side": {"type": "float", "default": 4}, "count": {"type": "int", "default": 1}},
}
def make(side, count):
    return Box(side, side, len(range(count)))
"""
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


@pytest.fixture
def library(cad):
    shutil.rmtree(cad.library)
    (cad.library / "spacers").mkdir(parents=True)
    (cad.library / "spacers/shim.py").write_text(SHIM)
    return cad.library


def test_step_reads_back_with_the_same_volume_and_names(cad):
    cad.execute(
        f"{PLATE}\npin = Cylinder(2, 9); show(pin, 'pin'); show(pin.moved(Pos(30)), 'twin_ø')"
    )
    assert (
        cad.ok("export", filename="all", object_name="*").text
        == f"Exported to {cad.workspace}/all.step"
    )
    cad.execute("parts = import_step('all.step').children")
    read = "{p.label: (round(p.volume, 4), round(p.center().X)) for p in parts}"
    pin = round(36 * pi, 4)
    assert cad.execute(f"print({read})").strip() == str(
        {"plate": (7717.2567, 0), "pin": (pin, 0), "twin_ø": (pin, 30)}
    )
    imported = cad.ok("import_cad_file", path="/app/all.step").json
    assert (imported["imported"], imported["members"]) == ("all", ["plate", "pin", "twin_ø"])
    assert imported["volume"] == approx(PLATE_VOLUME + 72 * pi)
    assert cad.run("pin.parent, pin.label") == "(None, '')"


@pytest.mark.parametrize(
    ("shape", "volume"),
    [
        ("Box(40, 20, 10) - Cylinder(3, 10)", PLATE_VOLUME),
        ("Cone(3, 0, 4)", 12 * pi),
        ("Rot(10, 20, 30) * Sphere(3)", 36 * pi),
        ("fillet(Box(10, 10, 10).edges(), 1)", 512 + 384 + 24 * pi + 4 * pi / 3),
    ],
)
def test_stl_is_watertight(cad, shape, volume):
    cad.execute(f"result = {shape}")
    cad.ok("export", filename="mesh.STL", format="stl")
    mesh = trimesh.load(cad.workspace / "mesh.STL")
    assert mesh.is_watertight and mesh.is_winding_consistent
    assert mesh.volume == approx(volume, rel=3e-3)


def test_an_export_follows_its_extension_and_a_cell_can_use_it_again(cad):
    cad.execute("result = Box(10, 10, 10)")
    assert cad.ok("export", filename="cube.stl").text.endswith("/cube.stl")
    cad.ok("import_cad_file", path="cube.stl")
    assert "volume=500" in cad.execute(
        "show(get_object('cube') & Pos(5) * Box(10, 10, 10), 'half')"
    )
    cad.ok("save_snapshot", name="exported")
    cad.run("!rm cube.stl")
    cad.ok("restore_snapshot", name="exported", files=True)
    cad.ok("delete_snapshot", name="exported")
    assert (cad.workspace / "cube.stl").exists()


def test_taking_all_objects_says_when_that_misses_the_current_shape(cad):
    def notes():
        return [cad.ok("render_view").notes, cad.ok("export", filename="x", object_name="*").notes]

    cad.execute("base = Box(4, 4, 4); show(base, 'base')")
    assert not any("left out" in note for note in notes())
    cad.execute("drilled = base - Cylinder(1, 9)")
    assert all("The current shape is left out" in note for note in notes())
    assert "left out" not in cad.ok("render_view", objects="base").notes
    assert not cad.ok("export", filename="x.stl").notes
    cad.execute("show(drilled, 'base'); show(Pos(Z=4) * drilled, 'lid')")
    assert not any("left out" in note for note in notes())
    assert "3MF keeps them apart" in cad.ok("export", filename="x.stl", object_name="*").notes


def test_each_format_goes_to_the_host_and_comes_back_as_a_solid(cad, tmp_path):
    cad.execute("show(Box(10, 10, 10) - Box(2, 2, 2) + Pos(20) * Box(1, 1, 1), 'hollow')")
    paths = [f"{tmp_path}/new/part.{extension}" for extension in ("step", "stl", "3mf")]
    reply = cad.ok("export", filename=f"{tmp_path}/new/part", format="STEP, stl,3mf")
    assert reply.text == "\n".join(["Exported to:", *paths])
    for path in paths:
        imported = cad.ok("import_cad_file", path=path, name="back").json
        assert (imported["volume"], imported["solids"]) == (993, 2)
        assert cad.ok("validate").json["ok"]
        assert cad.ok("interference", object_a="back", object_b="hollow").json["volume"] == approx(
            993
        )


def test_a_failed_export_leaves_the_old_file_whole(cad, tmp_path):
    cad.execute("result = Line((0, 0), (1, 1))")
    for folder, name in ((cad.workspace, "old"), (tmp_path, f"{tmp_path}/old")):
        for extension in ("step", "stl"):
            (folder / f"old.{extension}").write_text("precious")
        assert "no faces to mesh" in cad.error("export", filename=name, format="step,stl")
        assert [path.read_text() for path in folder.glob("old.*")] == ["precious"] * 2


def test_a_host_path_is_judged_by_the_allowed_folders(cad, tmp_path_factory):
    cad.execute(PLATE)
    outside = tmp_path_factory.getbasetemp().parent / "outside.step"
    for tool, argument in [
        ("export", "filename"),
        ("render_view", "save_to"),
        ("script", "save_to"),
        ("import_cad_file", "path"),
        ("execute_file", "path"),
    ]:
        assert "is not within allowed directories" in cad.error(tool, **{argument: str(outside)})
        cad.error(tool, **{argument: "../outside.step"})
    assert not outside.exists() and not list(cad.workspace.parent.glob("outside*"))


def test_a_large_mesh_is_measured_drawn_and_exported_but_not_cut(cad):
    ring = trimesh.creation.torus(30, 10, 120, 90)
    ring.export(cad.workspace / "ring.stl")
    imported = cad.ok("import_cad_file", path="ring.stl").json
    assert imported["volume"] == approx(ring.volume) and imported["bbox"] == approx(
        ring.extents, abs=1e-3
    )
    assert cad.ok("validate").json["ok"] and cad.ok("render_view", clip_plane="x").images
    cad.ok("export", filename="again", format="stl")
    assert trimesh.load(cad.workspace / "again.stl").is_watertight
    assert "is a bare mesh" in cad.error("export", filename="again")
    assert "is a bare mesh" in cad.error("interference", object_a="ring", object_b="ring")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_files_read_alike_however_they_were_saved(cad, library, encoding):
    def save(path, text):
        if encoding == "cp1252" and path.suffix == ".py":
            text = "# coding: cp1252\n" + text
        path.write_text(text, encoding, newline="\r\n")
        return str(path)

    cad.execute(PLATE)
    cad.ok("export", filename="plate")
    step = save(cad.workspace / "saved.STP", (cad.workspace / "plate.step").read_text())
    assert cad.ok("import_cad_file", path=step).json["volume"] == approx(PLATE_VOLUME)
    stl = save(
        cad.workspace / "saved.stl",
        trimesh.creation.box((1, 2, 3)).export(file_type="stl_ascii").upper(),
    )
    assert cad.ok("import_cad_file", path=stl).json["volume"] == 6
    assert (
        cad.ok(
            "execute_file", path=save(cad.workspace / "saved.py", "x = 1\nprint('ø')\n")
        ).text.strip()
        == "ø"
    )
    save(library / "spacers/shim.py", SHIM)
    assert cad.ok("search_library", query="Ø").json[0]["description"] == "A thin Shim, ø free"
    assert "volume=16 mm³" in cad.ok("load_part", name="spacers/shim").text


def test_the_encoding_of_python_source_is_never_guessed(cad, library):
    (cad.workspace / "latin.py").write_text("x = 1\ny = 2\nprint('ø')", "cp1252")
    (library / "latin.py").write_text(SHIM, "cp1252")
    (listed,) = cad.ok("search_library", query="latin").json
    refusals = [cad.error("execute_file", path="latin.py"), cad.error("load_part", name="latin")]
    for refusal in [*refusals, listed["error"]]:
        assert "byte 0xf8" in refusal and "Save it as UTF-8" in refusal
    (library / "latin.py").write_text("# coding: cp1251\n" + SHIM.replace("ø", "щ"), "cp1251")
    assert cad.ok("search_library", query="latin").json[0]["description"] == "A thin Shim, щ free"


def test_the_encoding_of_step_names_is_never_guessed(cad):
    cad.execute("show(Box(1, 1, 1), 'beam'); show(Pos(5) * Box(1, 1, 1), 'pin')")
    cad.ok("export", filename="latin", object_name="*")
    path = cad.workspace / "latin.step"
    path.write_text(path.read_text().replace("beam", "Träger"), "latin-1")
    unnamed = cad.ok("import_cad_file", path="latin.step")
    assert "names are not UTF-8" in unnamed.notes and "`encoding`" in unnamed.notes
    named = cad.ok("import_cad_file", path="latin.step", encoding="latin-1")
    assert (named.json["members"], named.notes) == (["Träger", "pin"], "")
    assert "unknown encoding" in cad.error("import_cad_file", path="latin.step", encoding="nope")


def test_a_3mf_files_unit_and_placement_count(cad):
    cad.execute("show(Box(1, 1, 1), 'cube')")
    cad.ok("export", filename="cube", format="3mf")
    with (
        zipfile.ZipFile(cad.workspace / "cube.3mf") as old,
        zipfile.ZipFile(cad.workspace / "inch.3mf", "w") as new,
    ):
        for name in old.namelist():
            text = old.read(name).decode().replace('"millimeter"', '"inch"')
            new.writestr(name, text.replace("<item ", '<item transform="1 0 0 0 1 0 0 0 1 2 0 0" '))
    assert cad.ok("import_cad_file", path="inch.3mf").json["bbox"] == [25.4] * 3
    assert cad.ok("measure").json["center"]["x"] == approx(50.8)


def test_a_bad_cad_file_gets_its_reason_and_changes_nothing(cad):
    cad.execute(PLATE)
    cad.ok("export", filename="good", format="step,stl,3mf")
    good = {kind: (cad.workspace / f"good.{kind}").read_bytes() for kind in ("step", "stl", "3mf")}
    for name, data, reason in [
        ("bad.step", b"", "the file is empty"),
        ("bad.step", good["stl"], "does not start with ISO-10303-21"),
        ("bad.step", good["step"][:3000], "cut short"),
        ("bad.step", b"ISO-10303-21;\nnonsense\nEND-ISO-10303-21;", "malformed"),
        ("bad.step", re.sub(rb"#\d*7 = .*?;", b"", good["step"], flags=re.S), "malformed"),
        ("bad.stl", good["stl"][:500], "cut short"),
        ("bad.stl", b"hello", "no triangles"),
        ("bad.stl", good["stl"][:96] + b"\xff" * 4 + good["stl"][100:], "not a finite number"),
        ("bad.3mf", b"hello", "not a ZIP archive"),
        ("bad.3mf", good["3mf"][:500], "Cannot read bad.3mf as 3MF"),
        ("bad.obj", b"v 0 0 0", "Use: step, stp, stl, 3mf"),
    ]:
        (cad.workspace / name).write_bytes(data)
        assert reason in cad.error("import_cad_file", path=name), name
    assert "File not found: absent.stl" in cad.error("import_cad_file", path="absent.stl")
    assert [entry["name"] for entry in cad.ok("list_objects").json] == ["plate"]


def test_parts_are_found_by_every_word_and_loaded_with_parameters(cad, library):
    (part,) = cad.ok("search_library", query="SHIM packing spacers").json
    assert (part["name"], part["category"], part["tags"]) == (
        "spacers/shim",
        "spacers",
        ["packing"],
    )
    assert (
        cad.ok("search_library", query="shim gear").text == "No parts found matching 'shim gear'."
    )
    for params in ({"side": 2, "count": 3.0}, '{"side": 2, "count": 3}'):
        reply = cad.ok("load_part", name="spacers/shim", params=params)
        assert reply.text.startswith("Loaded 'spacers/shim': volume=12 mm³, faces=6.")
    assert cad.ok("measure", query="volume", object_name="spacers/shim").json == {"volume": 12}
    assert "make" not in cad.ok("session_state").json["variables"]

    (library / "spacers/shim.py").write_text(SHIM.replace('"default": 4', '"default": 5'))
    assert "volume=25 mm³" in cad.ok("load_part", name="spacers/shim").text
    for arguments, message in [
        ({"name": "../shim"}, "Unknown part '../shim'. Available: ['spacers/shim']"),
        ({"params": {"size": 1}}, "Unknown parameters: ['size']. Expected: ['side', 'count']"),
        ({"params": {"side": "wide"}}, "Parameter 'side' of 'spacers/shim' must be float"),
        ({"params": {"side": 0}}, "Part 'spacers/shim' failed at line 8"),
        ({"params": "{side"}, "Invalid params JSON"),
        ({"params": "[1]"}, "`params` must be a JSON object"),
    ]:
        assert cad.error("load_part", **{"name": "spacers/shim", **arguments}).startswith(message)


def test_the_library_flag_turns_the_toolset_on_and_the_variable_does_not(launch, tmp_path):
    by_flag = launch("--library", tmp_path)
    assert "load_part" in [tool.name for tool in by_flag.tools()]
    by_variable = launch(environment={"BUILD123D_PART_LIBRARY": str(tmp_path)})
    assert "load_part" not in [tool.name for tool in by_variable.tools()]


def test_a_bad_part_does_not_hide_the_rest(cad, library, tmp_path):
    unreadable = {
        "syntax": ("def make(:", "syntax error"),
        "computed": ("PART_INFO = {'tags': list('ab')}", "must hold only plain"),
        "tags": ("PART_INFO = {'tags': 3}", "tags must be a list"),
        "huge": ("#" * (2 << 20), "over the limit"),
    }
    unusable = {
        "idle": ("raise SystemError('this ran')", "this ran"),
        "nomake": ("x = 1", "has no make()"),
        "nothing": ("def make(): pass", "returned NoneType, not a shape"),
        "nosy": ("import os", "Import of 'os' is not allowed."),
        "endless": ("def make(): sum(range(10**13))", "Timed out"),
    }
    for name, (source, _) in {**unreadable, **unusable}.items():
        (library / f"{name}.py").write_text(source)
    (tmp_path / "private.py").write_text(SHIM)
    (library / "link.py").symlink_to(tmp_path / "private.py")
    unreadable["link"] = ("", "not a readable file inside the library")

    errors = {part["name"]: part.get("error") for part in cad.ok("search_library").json}
    assert {name for name, error in errors.items() if not error} == {"spacers/shim", *unusable}
    for name, (_, reason) in {**unreadable, **unusable}.items():
        timeout = 0.5 if name == "endless" else 300
        assert reason in cad.error("load_part", name=name, timeout=timeout)
    assert cad.ok("load_part", name="spacers/shim").text.startswith("Loaded")
