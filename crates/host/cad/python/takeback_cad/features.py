"""Looks inside a shape: whether it is sound, and its cross-sections."""

from collections import Counter

from build123d import Face, Plane, Shape, Vector
from OCP.BRep import BRep_Tool
from OCP.BRepCheck import BRepCheck_Analyzer
from OCP.TopAbs import TopAbs_EDGE, TopAbs_FORWARD, TopAbs_REVERSED

from . import geometry, measure, meshes, tool
from .geometry import Json, rounded
from .model import MODEL


@tool
def validate(name: str) -> Json:
    shape = MODEL.find(name)
    solids = shape.solids()
    volume = geometry.volume(shape)
    if geometry.is_mesh(shape):
        valid = True
        uses = meshes.edge_uses(meshes.weld(meshes.triangles_of(shape))[1]).tolist()
    else:
        valid = bool(shape) and BRepCheck_Analyzer(shape.wrapped).IsValid()
        uses = _edge_uses(shape)
    free, crowded = sum(count == 1 for count in uses), sum(count > 2 for count in uses)
    faults = {
        "The shape is empty.": geometry.is_empty(shape),
        "It has no solid: it is a curve, a sketch or a shell.": not solids and bool(shape.edges()),
        "Its faces or edges are malformed, or cross one another.": bool(shape) and not valid,
        f"It is not closed: {free} edges have a face on one side only.": free > 0,
        f"It is not manifold: more than two faces meet at {crowded} edges.": crowded > 0,
        "It is inside out, or has no volume.": any(geometry.volume(s) <= 0 for s in solids),
    }
    reasons = [reason for reason, found in faults.items() if found]
    closed = bool(shape.faces()) and free == 0
    return {
        "ok": not reasons and bool(solids),
        "valid": valid and not geometry.is_empty(shape),
        "closed": closed,
        "manifold": closed and crowded == 0,
        "solids": len(solids),
        "volume": rounded(volume),
        "reasons": reasons,
    }


@tool
def cross_sections(name: str, axis: int, count: int) -> list[Json]:
    """The first and last lie 1% inside the ends, where a plane would only graze the shape."""
    shape = MODEL.find(name)
    solids = geometry.require_solids(shape, name, "a cross-section")
    box = geometry.bounds(shape)
    normal = Vector([float(index == axis) for index in range(3)])
    side = 2 * max(box.size)
    sections = []
    for step in range(count):
        share = 0.01 + 0.98 * step / (count - 1) if count > 1 else 0.5
        origin = box.center
        origin[axis] = box.low[axis] + box.size[axis] * share
        sheet = Face.make_rect(side, side, Plane(origin=tuple(origin), z_dir=normal))
        area = sum(measure.common_part(solid, sheet).area for solid in solids)
        sections.append({"position": rounded(origin[axis]), "area": rounded(area)})
    return sections


def _edge_uses(shape: Shape) -> list[int]:
    """How many faces meet at each edge. A seam counts twice, and the tip of a cone not at all."""
    edges = (
        geometry.wrap(edge)
        for face in shape.faces()
        for edge in geometry.explore(face, TopAbs_EDGE)
        if edge.Orientation() in (TopAbs_FORWARD, TopAbs_REVERSED)
    )
    return list(Counter(e for e in edges if not BRep_Tool.Degenerated_s(e.wrapped)).values())
