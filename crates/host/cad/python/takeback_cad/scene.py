"""Meshes objects for the server's renderer, in the layout that its `Scene::read` documents."""

import hashlib
import struct
from array import array
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from build123d import Box, Color, Cylinder, Location, Shape
from OCP.BRepAdaptor import BRepAdaptor_Curve
from OCP.GCPnts import GCPnts_TangentialDeflection
from OCP.TopAbs import TopAbs_EDGE, TopAbs_FACE

from . import NOTES, CadError, geometry, meshes, tool
from .geometry import Json
from .model import MODEL, serialize

# How far a mesh may stray from its surface: as a share of the scene's size, and in radians.
_QUALITIES = {"standard": (6e-4, 0.3), "high": (1.5e-4, 0.15)}
_DARKEST = 0.5
_MAX_LEAVES = 200
_MAX_TRIANGLES = 4_000_000


class _Part(NamedTuple):
    name: str
    color: str | None
    shape: Shape


@tool
def outline(objects: str, quality: str) -> Json:
    """Names the parts, and digests their geometry for the server's cache of meshes."""
    parts = _parts(objects)
    digest = hashlib.sha256(quality.encode())
    for part in parts:
        digest.update(hashlib.sha256(serialize(part.shape)).digest())
    styles = [{"name": part.name, "color": part.color} for part in parts]
    return {"digest": digest.hexdigest(), "parts": styles}


@tool
def mesh(objects: str, quality: str) -> tuple[list[str], bytes]:
    """What could not be meshed, and the mesh."""
    return _encode(_parts(objects), quality)


@tool
def sample() -> tuple[list[str], bytes]:
    """A small scene for the health check."""
    return _encode([_Part("sample", None, Box(2, 2, 1) - Cylinder(0.5, 1))], "standard")


def _parts(objects: str) -> list[_Part]:
    parts = []
    if not objects.strip(", "):
        MODEL.note_left_out()
    for part in _choose(objects):
        if geometry.is_empty(part.shape):
            NOTES[f"'{part.name}' is empty, so it is not drawn."] = None
        else:
            parts += _split(part)
    if not parts:
        raise CadError("There is nothing to draw: the shape is empty. undo goes back a cell.")
    return parts


def _choose(objects: str) -> Iterator[_Part]:
    entries = [entry.strip() for entry in objects.split(",") if entry.strip()]
    if objects in MODEL.objects:
        entries = [objects]
    if not entries and not MODEL.objects:
        yield _Part("current shape", None, MODEL.find(""))
    for entry in entries or MODEL.objects:
        name, color = entry, ""
        if entry not in MODEL.objects and ":" in entry:
            name, color = (half.strip() for half in entry.rsplit(":", 1))
        yield _Part(name, color or None, MODEL.named(name))


def _split(part: _Part) -> list[_Part]:
    """Each member of an assembly is a part of its own, with its own color."""
    members = geometry.leaves(part.shape) if part.shape.children else ()
    leaves = [leaf for leaf in members if not geometry.is_empty(leaf.shape)]
    if not leaves or len(leaves) > _MAX_LEAVES:
        return [part._replace(color=part.color or _css(part.shape.color))]
    return [
        _Part(leaf.label or f"{part.name} {number}", part.color or _css(leaf.color), leaf.shape)
        for number, leaf in enumerate(leaves, 1)
    ]


def _css(color: Color | None) -> str | None:
    if color is None:
        return None
    channels = list(color)[:3]
    # Edges are drawn in black, and would not show on bd_warehouse's dark steel.
    lift = max(_DARKEST - max(channels), 0)
    return "#" + bytes(round((channel + lift) * 255) for channel in channels).hex()


def _encode(parts: list[_Part], quality: str) -> tuple[list[str], bytes]:
    box = geometry.bounds(*(part.shape for part in parts))
    share, angle = _QUALITIES[quality]
    deflection = max(max(box.size) * share, 1e-6)
    centering = Location(tuple(-value for value in box.center)).wrapped
    chunks: list[bytes | memoryview] = [
        struct.pack("<4s6dI", b"TBM1", *box.low, *box.high, len(parts))
    ]
    faults, total = [], 0
    for part in parts:
        shape = geometry.wrap(part.shape.wrapped.Moved(centering))
        counts = meshes.tessellate(shape, deflection, angle)
        if missing := counts.count(0):
            faults.append(f"{missing} faces of '{part.name}' could not be meshed, and are missing.")
        if (total := total + sum(counts)) > _MAX_TRIANGLES:
            raise CadError(
                f"The picture would take over {_MAX_TRIANGLES:,} triangles. "
                "Draw fewer objects, or at standard quality."
            )
        if set(counts) == {1}:
            counts = [len(counts)]  # An imported mesh, whose facets are not edges worth drawing.
        chunks.append(array("I", [len(counts), *counts]).tobytes())
        if any(counts):
            chunks.append(memoryview(meshes.stl_of(shape))[meshes.STL_HEADER :])
        segments = array("f", _loose_curves(shape, deflection, angle))
        chunks += [struct.pack("<I", len(segments) // 6), segments.tobytes()]
    return faults, b"".join(chunks)


def _loose_curves(shape: Shape, deflection: float, angle: float) -> Iterator[float]:
    for edge in geometry.explore(shape, TopAbs_EDGE, outside=TopAbs_FACE):
        curve = BRepAdaptor_Curve(geometry.wrap(edge).wrapped)
        samples = GCPnts_TangentialDeflection(curve, angle / 2, deflection)
        points = [samples.Value(index + 1).Coord() for index in range(samples.NbPoints())]
        for start, end in pairwise(points):
            yield from (*start, *end)
