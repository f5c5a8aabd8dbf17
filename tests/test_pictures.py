"""Whatever a cell shows or a file holds, a reply has only pictures that a model API takes."""

import base64
import io
import json
import re
import struct
import sys
import zlib

import numpy as np
import pytest
from conftest import BINARY
from long_cells import CELL
from PIL import Image, ImageOps

from bench.client import connect, stdio

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    workspace = tmp_path_factory.mktemp("pictures")
    flags = ["--python", sys.executable, "--workspace", workspace, "--toolsets", "notebook"]
    with connect(stdio([BINARY, "mcp", *flags])) as agent:
        agent.workspace = workspace
        yield agent


def pictures(reply):
    """Also checks what must hold for every reply."""
    assert len(reply.result.model_dump_json()) < 1_000_000
    found = [Image.open(io.BytesIO(base64.b64decode(each.data))) for each in reply.images]
    for block, picture in zip(reply.images, found, strict=True):
        picture.load()
        assert block.mime_type == Image.MIME[picture.format] and max(picture.size) <= 2000
    return found


def originals(workspace, reply):
    paths = re.findall(r"The original is (?:/app/)?(\S+)", f"{reply.text}\n{reply.notes}")
    return [workspace / path for path in paths]


def flag(width, height):
    """Red on the left, and blue on the right."""
    picture = Image.new("RGB", (width, height), RED)
    picture.paste(BLUE, (width // 2, 0, width, height))
    return picture


def encoded(picture, kind, **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def ends(picture):
    return [picture.convert("RGB").getpixel((x, picture.height - 1)) for x in (0, -1)]


def read(agent, data, name="picture.png"):
    (agent.workspace / name).write_bytes(data)
    return agent.ok("read_file", relpath=name)


def show(agent, data):
    (agent.workspace / "shown").write_bytes(data)
    return agent.ok(CELL, code="display({'image/png': open('shown', 'rb').read()}, raw=True)")


def test_a_plot_of_noise_passes_the_official_client_over_http(serve):
    async def progress(amount, total, message):
        pass

    code = (
        "import matplotlib.pyplot as plt, numpy as np\n"
        "plt.figure(figsize=(10, 10)); plt.imshow(np.random.rand(800, 800, 3))"
    )
    server = serve()
    with server.connect() as agent:
        reply = agent.ok(CELL, code=code, progress=progress)
    (picture,) = pictures(reply)
    path = re.search(r"The original is /app/(\S+)", reply.notes)[1]
    original = server.request("GET", f"/files/{path}").content
    assert len(original) > 1_000_000 and path in reply.text
    assert picture.width > 0.8 * Image.open(io.BytesIO(original)).width


def test_a_wide_plot_is_scaled_down_and_its_one_original_is_named(agent):
    data = encoded(flag(9000, 450), "png")
    before = set(agent.workspace.glob(".takeback/image-*"))
    reply = show(agent, data)
    (picture,) = pictures(reply)
    assert (picture.size, ends(picture)) == ((2000, 100), [RED, BLUE])
    assert "scaled down from 9000×450 to 2000×100" in reply.notes
    (original,) = set(agent.workspace.glob(".takeback/image-*")) - before
    assert originals(agent.workspace, reply) == [original] and original.read_bytes() == data


@pytest.mark.parametrize("kind", ["png", "jpeg", "gif", "webp"])
def test_the_type_is_that_of_the_bytes(agent, kind):
    data = encoded(flag(40, 30), kind)
    shown = show(agent, data)
    assert shown.text.endswith(f".{kind.replace('jpeg', 'jpg')}]")
    for reply in (shown, read(agent, data)):
        (block,) = reply.images
        assert (block.mime_type, base64.b64decode(block.data)) == (f"image/{kind}", data)
        assert not originals(agent.workspace, reply)


def test_ipython_can_show_a_gif(agent):
    flag(40, 30).save(agent.workspace / "a.gif")
    reply = agent.ok(CELL, code="import IPython; IPython.display.Image('a.gif')")
    assert [each.format for each in pictures(reply)] == ["GIF"]


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *[("png", mode, {}) for mode in ("1", "L", "LA", "P", "RGBA")],
        *[("jpeg", mode, {"quality": 95}) for mode in ("L", "RGB", "CMYK")],
        ("jpeg", "RGB", {"quality": 95, "progressive": True}),
        ("gif", "P", {}),
        ("gif", "P", {"save_all": True, "append_images": [Image.new("P", (2500, 50))]}),
        ("webp", "RGB", {"quality": 95}),
        ("webp", "RGBA", {"lossless": True}),
        ("webp", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (2500, 50))]}),
    ],
)
def test_each_kind_of_file_scales_as_pillow_scales_it(agent, kind, mode, options):
    source = flag(2500, 50)
    source = source.convert("L").point(lambda grey: 255 * (grey > 50)) if mode == "1" else source
    data = encoded(source.convert(mode), kind, **options)
    (picture,) = pictures(read(agent, data))
    expected = Image.open(io.BytesIO(data)).convert("RGB").resize((2000, 40), Image.Resampling.BOX)
    assert np.abs(np.asarray(picture, int) - np.asarray(expected, int)).mean() < 2


def test_what_is_transparent_turns_white_and_a_thin_line_stays(agent):
    source = Image.new("RGBA", (1, 6000))
    source.putpixel((0, 3001), (0, 0, 0, 255))
    (picture,) = pictures(read(agent, encoded(source, "png")))
    assert sorted(picture.getcolors()) == [(1, (170, 170, 170)), (1999, WHITE)]


def test_a_photo_keeps_which_way_is_up(agent):
    exif = Image.Exif()
    exif[0x0112] = 6
    (picture,) = pictures(read(agent, encoded(flag(2500, 50), "jpeg", exif=exif)))
    assert ImageOps.exif_transpose(picture).size == (40, 2000)


def claiming(width, height):
    data = bytearray(encoded(flag(2, 2), "png"))
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.parametrize(
    ("data", "why"),
    [
        (encoded(flag(400, 300), "png")[:-200], "it is damaged"),
        (encoded(flag(400, 300), "gif")[:-200], "it is damaged"),
        (encoded(flag(400, 300), "webp")[:-200], "it is damaged"),
        (b"\xff\xd8\xff and no more", "it is damaged"),
        (claiming(60_000, 60_000), "at 60000×60000 pixels it is too large"),
        (claiming(2**30, 1), "it is too large"),
    ],
    ids=["png", "gif", "webp", "jpeg", "area", "side"],
)
def test_what_cannot_be_decoded_is_named_and_not_sent(agent, data, why):
    reply = show(agent, data)
    assert not reply.images and why in reply.notes
    assert [each.read_bytes() for each in originals(agent.workspace, reply)] == [data]


def test_a_jpeg_that_is_cut_short_is_sent_as_a_whole_picture(agent):
    data = encoded(flag(800, 800), "jpeg")
    reply = show(agent, data[: len(data) // 2])
    (picture,) = pictures(reply)
    assert picture.getpixel((0, 0))[0] > 240 and "as far as it could be read" in reply.notes


def test_another_format_is_saved_and_not_sent(agent):
    reply = show(agent, encoded(flag(4, 3), "bmp"))
    assert not reply.images and "not shown, as it is not PNG, JPEG, GIF or WebP" in reply.text


def test_many_pictures_and_the_worst_text_share_one_megabyte(agent):
    noise = np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)
    Image.fromarray(noise).save(agent.workspace / "noise.png")
    flag(40, 30).save(agent.workspace / "small.png")
    reply = agent.ok(
        CELL,
        code="from IPython.display import Image\nprint('\\x01' * 39_000)\n"
        "for name in ['small'] + ['noise'] * 7: display(Image(name + '.png'))",
    )
    small, *large = pictures(reply)
    assert (small.size, len(large), len(originals(agent.workspace, reply))) == ((40, 30), 7, 7)


def test_hundreds_of_pictures_take_one_line(agent):
    flag(4, 3).save(agent.workspace / "tiny.png")
    code = "from IPython.display import Image\nfor _ in range(210): display(Image('tiny.png'))"
    reply = agent.ok(CELL, code=code)
    line = r"\[210 images: 20 are in this reply, and 200 are saved as /app/(\S+)\]"
    assert len(list(agent.workspace.glob(re.fullmatch(line, reply.text)[1]))) == 200
    assert len(pictures(reply)) == 20 and not reply.notes


def test_a_notebooks_picture_is_fitted_too(agent):
    data = encoded(flag(3000, 30), "webp", lossless=True)
    bundle = {"image/png": base64.b64encode(data).decode()}
    output = {"output_type": "display_data", "metadata": {}, "data": bundle}
    cell = {"cell_type": "code", "id": "a", "metadata": {}, "source": "", "outputs": [output]}
    notebook = {"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
    (agent.workspace / "wide.ipynb").write_text(json.dumps(notebook))
    agent.ok("open_notebook", path="wide.ipynb")
    reply = agent.ok("get_image_output", index=0)
    assert [each.size for each in pictures(reply)] == [(2000, 20)]
    (original,) = originals(agent.workspace, reply)
    assert (original.suffix, original.read_bytes()) == (".webp", data)
