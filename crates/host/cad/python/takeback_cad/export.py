"""Turns objects into the bytes of STEP, STL and 3MF files. The server writes them."""

import re
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
from build123d import Box, Compound, Mesher, Shape, export_step
from OCP.BRepBuilderAPI import BRepBuilderAPI_Copy

from . import NOTES, CadError, geometry, meshes, tool
from .model import MODEL

_ANGLE = 0.2
_MAX_BYTES = 200 << 20


@tool
def export(name: str, formats: list[str]) -> tuple[list[int], bytes]:
    """The sizes of the files, and the files one after another."""
    shape = _choose(name)
    files = [_WRITERS[format](shape) for format in formats]
    if sum(map(len, files)) > _MAX_BYTES:
        raise CadError(
            f"The files would take over {_MAX_BYTES >> 20} MB, so nothing was exported. "
            "Export fewer objects or formats at a time."
        )
    if name == "*":
        MODEL.note_left_out()
    if "stl" in formats and len(shape.children) > 1:
        note = "An STL file is one mesh, in which parts that touch merge. 3MF keeps them apart."
        NOTES[note] = None
    return [len(file) for file in files], b"".join(files)


@tool
def sample_size(format: str) -> int:
    """For the health check."""
    return len(_WRITERS[format](Box(1, 1, 1)))


def _choose(name: str) -> Shape:
    if name == "*" and not MODEL.objects:
        raise CadError("No named objects in session. Register shapes with show(shape, name).")
    chosen = MODEL.all_named() if name == "*" else {name: MODEL.find(name)}
    members = []
    for each, shape in chosen.items():
        if geometry.is_empty(shape):
            raise CadError(f"{geometry.title(each)} is empty, so nothing was exported.")
        members.append(_copy(shape, each or MODEL.name_of(shape) or shape.label))
    return Compound(label="assembly", children=members) if name == "*" else members[0]


def _copy(shape: Shape, label: str) -> Shape:
    """STEP keeps one name for parts that share geometry, so each gets geometry of its own."""
    if shape.children:
        copy = Compound(children=[_copy(child, child.label) for child in shape.children if child])
        copy.locate(shape.location)
    else:
        copy = geometry.wrap(BRepBuilderAPI_Copy(shape.wrapped).Shape())
    copy.label, copy.color = label, shape.color
    return copy


def _step(shape: Shape) -> bytes:
    geometry.require_exact(shape, shape.label, "STEP")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.step")
        export_step(shape, path)
        return re.sub(rb"[\x80-\xff]+", _escape, path.read_bytes())


def _escape(letters: re.Match[bytes]) -> bytes:
    """Writes what is not ASCII in STEP's own way. build123d encodes names as UTF-8 twice over."""
    text = letters[0].decode(errors="replace")
    with suppress(UnicodeError):
        text = text.encode("latin-1").decode()
    return b"\\X2\\" + text.encode("utf-16-be").hex().upper().encode() + b"\\X0\\"


def _stl(shape: Shape) -> bytes:
    welded = [_mesh(leaf.shape, leaf.label) for leaf in geometry.leaves(shape)]
    return meshes.to_stl(np.concatenate([vertices[triangles] for vertices, triangles in welded]))


def _3mf(shape: Shape) -> bytes:
    from lib3mf import Lib3MF

    mesher = Mesher()
    for leaf in geometry.leaves(shape):
        vertices, triangles = _mesh(leaf.shape, leaf.label)
        mesh = mesher.model.AddMeshObject()
        mesh.SetName(leaf.label)
        indices = triangles.astype("<u4")
        mesh.SetGeometry(
            list((Lib3MF.Position * len(vertices)).from_buffer_copy(vertices.tobytes())),
            list((Lib3MF.Triangle * len(indices)).from_buffer_copy(indices.tobytes())),
        )
        if leaf.color is not None:
            materials = mesher.model.AddBaseMaterialGroup()
            color = materials.AddMaterial(leaf.label, mesher.wrapper.FloatRGBAToColor(*leaf.color))
            mesh.SetObjectLevelProperty(materials.GetResourceID(), color)
        mesher.model.AddBuildItem(mesh, mesher.wrapper.GetIdentityTransform())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.3mf")
        mesher.write(path)
        return path.read_bytes()


def _mesh(shape: Shape, name: str) -> tuple[meshes.Array, meshes.Array]:
    deflection = max(geometry.bounds(shape).size) * 1e-4
    counts = meshes.tessellate(shape, max(deflection, 1e-6), _ANGLE)
    if not counts:
        raise CadError(f"{geometry.title(name)} has no faces to mesh. Export it as STEP.")
    if missing := counts.count(0):
        raise CadError(
            f"{geometry.title(name)} has {missing} faces that cannot be meshed, so the file would "
            "have holes. validate may say why."
        )
    return meshes.weld(meshes.corners_in(meshes.stl_of(shape)))


_WRITERS = {"step": _step, "stl": _stl, "3mf": _3mf}
