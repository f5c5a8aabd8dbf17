"""Measurements, against closed-form values."""

from math import pi, sqrt

import pytest
from pytest import approx


def measure(cad, query, name="", **more):
    return cad.ok("measure", query=query, object_name=name, **more).json


def test_a_drilled_plate(cad):
    cad.execute("result = Pos(1, 2, 3) * (Box(40, 20, 10) - Cylinder(3, 10))")
    assert measure(cad, "VOLUME") == {"volume": approx(8000 - 90 * pi, rel=1e-9)}
    assert measure(cad, "area") == {"area": approx(2800 - 18 * pi + 60 * pi, rel=1e-9)}
    assert measure(cad, "topology") == {"faces": 7, "edges": 15, "vertices": 10}
    assert measure(cad, "min_wall_thickness") == {"min_wall_thickness": approx(7)}
    center = {"x": 1, "y": 2, "z": 3}
    sizes = {"xsize": 40, "ysize": 20, "zsize": 10}
    limits = {"xmin": -19, "xmax": 21, "ymin": -8, "ymax": 12, "zmin": -2, "zmax": 8}
    assert cad.ok("measure").json == {**limits, **sizes, "center": center}
    summary = measure(cad, "summary")
    assert (summary["volume"], summary["bbox"], summary["center"]) == (7717.2567, sizes, center)
    hole = {"axis": [0, 0, -1], "location": [1, 2, 8], "diameter": 6, "depth": 10}
    assert cad.ok("find_holes").json == {
        "count": 1,
        "holes": [{**hole, "bottom": "through", "cbore": None}],
    }


@pytest.mark.parametrize(
    ("shape", "volume", "area"),
    [
        ("Sphere(3)", 36 * pi, 36 * pi),
        ("Torus(5, 2)", 40 * pi**2, 40 * pi**2),
        ("Cone(3, 0, 4)", 12 * pi, 24 * pi),
        ("Box(0.001, 0.001, 0.001)", 1e-9, 6e-6),
        ("Circle(2)", 0, 4 * pi),
        (
            "Compound([Compound([Box(1, 1, 1), Pos(3) * Box(1, 1, 1)]), Pos(6) * Box(1, 1, 1)])",
            3,
            18,
        ),
        ("Part()", 0, 0),
    ],
)
def test_volume_and_area(cad, shape, volume, area):
    cad.execute(f"result = {shape}")
    assert measure(cad, "volume")["volume"] == approx(volume, rel=1e-7)
    assert measure(cad, "area")["area"] == approx(area, rel=1e-7)


@pytest.mark.parametrize(
    ("shape", "thickness"),
    [
        ("Cylinder(10, 30) - Cylinder(9.6, 30)", 0.4),
        ("Cylinder(10, 30) - Pos(1.3, 0.7) * Cylinder(7, 30)", 3 - sqrt(1.3**2 + 0.7**2)),
        ("Box(40, 20, 10) - Pos(11, 5.5) * Cylinder(3, 10)", 1.5),
        ("Box(30, 30, 10) - Pos(9, 9, 1.25) * Cylinder(1, 10)", 1.25),
        ("chamfer(Box(20, 20, 6).edges(), 1)", 6),
        ("Sphere(5) - Sphere(4)", 1),
    ],
)
def test_the_thinnest_wall_is_found_away_from_the_middle_of_a_face(cad, shape, thickness):
    cad.execute(f"result = {shape}")
    assert measure(cad, "min_wall_thickness")["min_wall_thickness"] == approx(thickness, abs=1e-4)


def test_a_pin_in_a_bore(cad):
    cad.execute("show(Box(30, 30, 5) - Cylinder(6.1, 5), 'plate'); show(Cylinder(6.2, 5), 'pin')")
    pair = {"object_a": "plate", "object_b": "pin"}
    tight = cad.ok("interference", **pair).json
    assert tight["interferes"] and tight["volume"] == approx(5 * pi * (6.2**2 - 6.1**2))
    assert round(tight["volume"], 2) == 19.32
    assert (tight["bounds"]["xmin"], tight["bounds"]["zmax"]) == (-6.2, 2.5)
    cad.execute("show(Cylinder(6, 5), 'pin')")
    assert cad.ok("interference", **pair).json == {"interferes": False, "volume": 0}
    assert measure(cad, "clearance", "plate", object_name2="pin") == {"clearance": approx(0.1)}


@pytest.mark.parametrize(
    ("x", "status", "shared", "clearance"),
    [
        (0, "containing", 8, 0),
        (5, "interpenetrating", 4, 0),
        (6, "touching", 0, 0),
        (9, "apart", 0, 3),
    ],
)
def test_how_two_parts_fit(cad, x, status, shared, clearance):
    cad.execute(f"show(Box(10, 10, 10), 'big'); show(Pos({x}) * Box(2, 2, 2), 'small')")
    fit = cad.ok("compare", a="big", b="small", kind="Fit").json
    assert (fit["status"], fit["intersection_volume"]) == (status, approx(shared))
    assert measure(cad, "clearance", "big", object_name2="small")["clearance"] == approx(clearance)


def test_a_boolean_that_cannot_be_trusted_is_an_error_and_never_false(cad):
    cad.execute(
        "show(Box(4, 4, 4), 'good'); show(Circle(9), 'sketch')\n"
        "show(Solid(Shell(Box(2, 2, 2).faces()[1:])), 'leaky')"
    )
    assert "not a valid solid" in cad.error("interference", object_a="good", object_b="leaky")
    assert "has no solid" in cad.error("interference", object_a="good", object_b="sketch")


def test_two_shapes_compared(cad):
    cad.execute("show(Box(2, 2, 2), 'a'); show(Pos(3, 4) * Cylinder(1, 4), 'b')")
    compared = cad.ok("shape_compare", object_a="a", object_b="b").json
    assert compared["delta"] == {
        "volume": round(4 * pi - 8, 4),
        "faces": -3,
        "edges": -9,
        "vertices": -6,
        "bbox": [0, 0, 2],
        "center_offset": 5,
    }
    assert (compared["b"]["name"], compared["b"]["center"]) == ("b", {"x": 3, "y": 4, "z": 0})
    assert cad.ok("compare", a="a", b="b").json == compared


def test_cross_sections_of_a_hollow_ball(cad):
    cad.execute("result = Pos(Y=100) * (Sphere(5) - Sphere(3))")
    sections = cad.ok("cross_sections", axis="y", num_slices=5).json
    assert [section["position"] for section in sections] == [95.1, 97.55, 100, 102.45, 104.9]
    for section in sections:
        height = (section["position"] - 100) ** 2
        assert section["area"] == approx(pi * (25 - height - max(9 - height, 0)), abs=1e-3)


@pytest.mark.parametrize(
    ("cut", "holes"),
    [
        ("Pos(Z=-5) * Cylinder(2, 8)", [(4, 4, "flat", [0, 0, 1], None)]),
        (
            "Pos(Z=5) * Cylinder(2, 8) + Pos(Z=0.5) * Cone(0, 2, 1)",
            [(4, 4, "drill_point", [0, 0, -1], None)],
        ),
        (
            "Cylinder(2, 10) + Pos(Z=-4) * Cylinder(4, 2)",
            [(4, 8, "through", [0, 0, 1], {"diameter": 8, "depth": 2})],
        ),
        ("Cylinder(3, 10) + Pos(3) * Box(2, 2, 10)", [(6, 10, "through", [0, 0, -1], None)]),
        (
            "Cylinder(1, 10) + Rot(X=90) * Cylinder(2, 30)",
            [(2, 10, "through", [0, 0, -1], None), (4, 30, "through", [0, -1, 0], None)],
        ),
        ("extrude(SlotOverall(12, 4), 9, both=True)", []),
        ("Box(40, 40, 10) - Cylinder(5, 10)", []),
    ],
)
def test_holes_are_told_from_slots_and_bosses(cad, cut, holes):
    cad.execute(f"result = Box(30, 30, 10) - ({cut})")
    keys = ("diameter", "depth", "bottom", "axis", "cbore")
    assert [
        tuple(hole[key] for key in keys) for hole in cad.ok("find_holes").json["holes"]
    ] == holes


@pytest.mark.parametrize(
    ("shape", "closed", "manifold", "reason"),
    [
        ("Sphere(2) + Cone(1, 0, 9)", True, True, None),
        ("Shell(Box(1, 1, 1).faces()[1:])", False, False, "not closed: 4 edges"),
        ("Box(2, 2, 2) + Pos(2, 2) * Box(2, 2, 2)", True, False, "not manifold"),
        ("Solid(Box(1, 1, 1).solid().wrapped.Reversed())", True, True, "inside out"),
        ("Part()", False, False, "empty"),
    ],
)
def test_validate_says_what_is_wrong(cad, shape, closed, manifold, reason):
    cad.execute(f"result = {shape}")
    verdict = cad.ok("validate").json
    assert (verdict["ok"], verdict["closed"], verdict["manifold"]) == (not reason, closed, manifold)
    assert reason in " ".join(verdict["reasons"]) if reason else verdict["valid"]


def test_a_wrong_name_or_choice_lists_the_right_ones(cad):
    assert cad.ok("list_objects").text.startswith("No named objects in session.")
    for tool in ("measure", "render_view", "validate", "find_holes", "cross_sections"):
        assert cad.error(tool).startswith("No shape in session.")
    cad.execute("show(Box(1, 1, 1), 'a'); show(Box(1, 1, 1))")
    cad.execute("lid = Box(1, 1, 1)")
    assert "show(lid, 'lid') registers" in cad.error("measure", object_name="lid")
    unknown = "Unknown object 'b'. Registered: ['a', 'shape']"
    for tool, arguments, message in [
        ("measure", {"object_name": "b"}, unknown),
        ("interference", {"object_a": "a", "object_b": "b"}, unknown),
        ("render_view", {"objects": "a,b:red"}, unknown),
        ("export", {"filename": "x", "object_name": "b"}, unknown),
        ("measure", {"query": "mass"}, "Unknown query 'mass'. Use: bounding_box, volume,"),
        ("measure", {"query": "clearance"}, "clearance requires object_name2."),
        ("measure", {"timeout": 0}, "Wrong argument `timeout`"),
        ("render_view", {"direction": "up"}, "Unknown direction 'up'. Use: top, front, side, iso,"),
        ("render_view", {"clip_plane": "w"}, "Unknown clip_plane 'w'. Use: x, y, z"),
        ("render_view", {"objects": "a:blurple"}, "Unknown color 'blurple'."),
        ("render_view", {"clip_plane": "z", "clip_at": 3}, "The cut at z = 3 leaves nothing"),
        (
            "export",
            {"filename": "x", "format": "step,obj"},
            "Unknown format 'obj'. Use: step, stl, 3mf",
        ),
        (
            "cross_sections",
            {"num_slices": 10**6},
            "Wrong argument `num_slices`: expected 1 to 1000.",
        ),
        ("compare", {"a": "a", "kind": "mass"}, "Unknown kind 'mass'. Use: shape, fit, snapshot"),
        ("restore_snapshot", {"name": "s", "scope": "x"}, "Unknown scope 'x'. Use: all, geometry"),
    ]:
        assert cad.error(tool, **arguments).startswith(message)
