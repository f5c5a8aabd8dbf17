"""Pictures of real models. The renderer's own tests are in its crate."""

import base64
import io
from collections import Counter
from xml.etree import ElementTree

import pytest
from PIL import Image

L_BRACKET = "show(Box(60, 40, 10, align=Align.MIN) + Box(10, 40, 40, align=Align.MIN), 'bracket')"


def picture(cad, **arguments):
    (image,) = cad.ok("render_view", **arguments).images
    assert image.mime_type == "image/png"
    return Image.open(io.BytesIO(base64.b64decode(image.data)))


def areas(image, least=3000):
    """The colors that fill some area, other than the background's, and how many pixels each has."""
    counts = Counter({color: count for count, color in image.getcolors(1 << 20)})
    return {color: count for color, count in counts.items() if count >= least and min(color) < 220}


def dark_pixels(image):
    return sum(
        count
        for count, color in image.crop((90, 80, 680, 540)).getcolors(1 << 20)
        if max(color) < 70
    )


def test_a_bracket_has_edges_a_shade_for_each_direction_and_a_capped_cut(cad):
    cad.execute(L_BRACKET)
    whole = picture(cad)
    assert whole.size == (800, 600)
    assert len(areas(whole)) == 3 and dark_pixels(whole) > 800

    # The cap has the part's own, unshaded color, between the lines of the hatching.
    gray = {"objects": "bracket:#c8c8c8", "clip_plane": "Y"}
    assert (200, 200, 200) in areas(picture(cad, **gray, clip_keep="negative"))
    cut = areas(picture(cad, **gray, direction="front"))[200, 200, 200]
    pixels_per_mm = 592 / 60
    assert 0.55 < cut / ((600 + 300) * pixels_per_mm**2) < 0.85
    assert len(areas(picture(cad, clip_plane="y"))) == 3
    assert "The cut does not face this view" in cad.ok("render_view", clip_plane="y").notes


def test_a_picture_follows_every_change_and_undo(cad):
    cad.execute("a = Box(9, 9, 9); show(a, 'a'); show(Pos(20) * Sphere(3), 'b')")
    first = picture(cad).tobytes()
    assert picture(cad).tobytes() == first
    cad.execute("a.move(Pos(Z=5))")
    assert picture(cad).tobytes() != first
    cad.ok("undo")
    assert picture(cad).tobytes() == first
    assert picture(cad, quality="high").tobytes() != first
    assert picture(cad, objects="a").tobytes() != first


def test_members_of_an_assembly_keep_their_colors_and_places(cad):
    cad.execute(
        "a, b = Box(10, 10, 10), Pos(20) * Box(10, 10, 10)\n"
        "a.color, b.color = Color('red'), Color('blue')\n"
        "show(Rot(Z=180) * Compound(children=[a, b]), 'pair')"
    )
    image = picture(cad, direction="top")
    left, right = image.getpixel((190, 300)), image.getpixel((580, 300))
    assert left[2] > 150 > left[0] and right[0] > 150 > right[2]


def test_sketches_curves_and_far_or_tiny_parts_are_drawn(cad):
    for shape in (
        "Circle(5)",
        "Helix(2, 10, 4)",
        "Pos(1e7, 1e7) * Sphere(1)",
        "Box(1e-3, 1e-3, 1e-3)",
    ):
        cad.execute(f"result = {shape}")
        assert dark_pixels(picture(cad)) > 300, shape
    cad.execute("result = Box(1, 1, 1) - Box(2, 2, 2)")
    assert "the shape is empty" in cad.error("render_view")


def test_both_formats_are_saved_and_the_png_is_shown(cad):
    cad.execute(L_BRACKET.replace("'bracket'", "'<b>, & c:d'"))
    reply = cad.ok("render_view", format="BOTH", save_to="views/l.png")
    (image,) = reply.images
    assert (cad.workspace / "views/l.png").read_bytes() == base64.b64decode(image.data)
    for name in ("l.png", "l.svg"):
        assert f"Saved to {cad.workspace}/views/{name}" in reply.text
    drawing = ElementTree.parse(cad.workspace / "views/l.svg").getroot()
    assert {"hidden", "visible"} <= {element.get("class") for element in drawing}
    assert {"<b>, & c:d", "X 60"} <= {element.text for element in drawing}


@pytest.mark.parametrize("save_to", ["", "only/drawing"])
def test_an_svg_is_a_file_and_its_picture_a_png(cad, save_to):
    cad.execute(L_BRACKET)
    reply = cad.ok("render_view", format="svg", save_to=save_to)
    assert [image.mime_type for image in reply.images] == ["image/png"]
    path = reply.text.rpartition("Saved to ")[2].removeprefix("/app/")
    assert path.endswith(".svg") and reply.text.count("Saved to") == 1
    assert ElementTree.parse(cad.workspace / path).getroot().tag.endswith("svg")


def test_a_render_that_times_out_fails_alone(cad):
    cad.execute(
        "keep = 1; balls = [Solid.make_sphere(1 + n / 999) for n in range(300)]\n"
        "show(Compound(balls), 'heap')"
    )
    cad.ok("save_snapshot", name="s")
    assert "Timed out" in cad.error("render_view", quality="high", timeout=0.3)
    assert cad.run("keep") == "1"
    assert "Active geometry: current_shape, heap." in cad.ok("restore_snapshot", name="s").text


def test_the_health_check_really_renders_and_exports(cad):
    health = cad.ok("health_check").json
    assert health.pop("ok") is True
    assert list(health) == ["render_png", "render_svg", "export_step", "export_stl"]
    assert all(trial["ok"] for trial in health.values())
    assert health["export_stl"]["bytes"] == 84 + 12 * 50 and health["render_png"]["bytes"] > 5000
