"""Reads STEP, STL and 3MF files into the session."""

import codecs
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from build123d import Compound, Mesher, Shape, import_step

from . import NOTES, CadError, geometry, meshes, script, tool
from .geometry import Json
from .model import MODEL

# Noted at the start, since a cell may change directory.
_WORKSPACE = Path.cwd()
# By lib3mf's numbering: micron, millimeter, centimeter, inch, foot, meter.
_MILLIMETERS = (0.001, 1.0, 10.0, 25.4, 304.8, 1000.0)


@tool
def import_file(path: str, format: str, encoding: str, name: str, shown_as: str) -> Json:
    data = (_WORKSPACE / path).read_bytes()
    try:
        if not data.strip():
            raise ValueError("the file is empty")
        shape = _step(data, encoding) if format == "step" else _MESH_READERS[format](data)
    except Exception as error:
        raise CadError(f"Cannot read {shown_as} as {format.upper()}: {error}.") from None
    MODEL.register(name, shape)
    script.record_import(name, path, format)
    reply = {"imported": name, "format": format, **geometry.describe(shape)}
    reply["solids"] = len(shape.solids())
    if shape.children:
        reply["members"] = [leaf.label for leaf in geometry.leaves(shape)][:200]
    if geometry.is_mesh(shape):
        reply["note"] = (
            f"With over {meshes.MAX_FACETS:,} triangles it stays a bare mesh: it can be drawn, "
            "measured and exported as STL or 3MF, but not cut or joined."
        )
    elif not reply["solids"]:
        reply["note"] = "It has no closed solid, so it has no volume. validate says why."
    return reply


def _step(data: bytes, encoding: str) -> Shape:
    data = _text(data, encoding).lstrip().encode()
    if b"ISO-10303-21" not in data[:4096].upper():
        raise ValueError("it does not start with ISO-10303-21")
    if b"END-ISO-10303-21" not in data.upper():
        raise ValueError("it is cut short, with no END-ISO-10303-21")
    if "\ufffd".encode() in data:
        NOTES[
            f"The file's names are not {encoding or 'UTF-8'}, so some of their letters were "
            'replaced. Import it again with `encoding`, such as "latin-1" or "shift_jis".'
        ] = None
    with tempfile.NamedTemporaryFile(suffix=".step") as file:
        Path(file.name).write_bytes(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))
        shape = import_step(file.name)
    if geometry.is_empty(shape):
        raise ValueError("it is malformed, or holds no geometry")
    return shape


def _stl(data: bytes) -> Shape:
    # Binary files often start with "solid" too, so it is the size that tells them apart.
    count = int.from_bytes(data[80 : meshes.STL_HEADER], "little")
    end = meshes.STL_HEADER + count * meshes.STL_RECORD.itemsize
    if end <= len(data):
        return _from_corners(meshes.corners_in(data[:end]))
    text = _text(data).encode().lower()
    if b"\0" in text:
        raise ValueError(
            f"it is cut short: {count:,} triangles need {end:,} bytes, not {len(data):,}"
        )
    numbers = re.findall(rb"^\s*vertex\s+(\S+)\s+(\S+)\s+(\S+)", text.replace(b"\r", b"\n"), re.M)
    if not numbers:
        raise ValueError("it has no triangles")
    if len(numbers) % 3 or b"endsolid" not in text[text.rindex(b"vertex") :]:
        raise ValueError("it is cut short, or a facet does not have three vertices")
    return _from_corners(
        np.char.replace(np.array(numbers), b",", b".").astype(float).reshape(-1, 3, 3)
    )


def _3mf(data: bytes) -> Shape:
    """Mesher.read would ignore the file's unit, and where it places each object."""
    if not data.startswith(b"PK"):
        raise ValueError("it is not a ZIP archive")
    mesher = Mesher()
    with tempfile.NamedTemporaryFile(suffix=".3mf") as file:
        Path(file.name).write_bytes(data)
        mesher.model.QueryReader("3mf").ReadFromFile(file.name)
    to_millimeters = np.diag([_MILLIMETERS[int(mesher.model.GetUnit())]] * 3 + [1.0])
    members: list[Shape] = []
    items = mesher.model.GetBuildItems()
    while items.MoveNext():
        item = items.GetCurrent()
        placement = _matrix(item.GetObjectTransform()) @ to_millimeters
        members += _members(mesher.model, item.GetObjectResource(), placement)
    if not members:
        raise ValueError("it has nothing to build")
    return members[0] if len(members) == 1 else Compound(children=members)


def _members(model: Any, resource: Any, placement: meshes.Array) -> Iterator[Shape]:
    if resource.IsComponentsObject():
        group = model.GetComponentsObjectByID(resource.GetResourceID())
        for component in map(group.GetComponent, range(group.GetComponentCount())):
            inner = _matrix(component.GetTransform()) @ placement
            yield from _members(model, component.GetObjectResource(), inner)
        return
    mesh = model.GetMeshObjectByID(resource.GetResourceID())
    vertices = np.array([[*vertex.Coordinates, 1.0] for vertex in mesh.GetVertices()])
    if triangles := [list(triangle.Indices) for triangle in mesh.GetTriangleIndices()]:
        shape = _from_corners((vertices @ placement)[:, :3][triangles])
        shape.label = mesh.GetName()
        yield shape


def _matrix(transform: Any) -> meshes.Array:
    return np.column_stack([[list(row) for row in transform.Fields], [0, 0, 0, 1]])


def _from_corners(corners: meshes.Array) -> Shape:
    if not (np.abs(corners) < 1e12).all():
        raise ValueError("a coordinate is not a finite number")
    if len(corners) and len((welded := meshes.weld(corners))[1]):
        return meshes.to_shape(*welded)
    raise ValueError("it has no triangles")


def _text(data: bytes, encoding: str = "") -> str:
    """Geometry is ASCII, so a byte that does not fit can spoil only a name or a comment."""
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if is_wide else encoding or "utf-8-sig", errors="replace")


_MESH_READERS = {"stl": _stl, "3mf": _3mf}
