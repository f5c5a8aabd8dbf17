"""Recognizes round holes from the cylindrical faces that line them."""

import math
from dataclasses import dataclass, replace

from build123d import Axis, Edge, Face, GeomType, Shape, Vector
from OCP.BRepAdaptor import BRepAdaptor_Surface

from . import geometry, tool
from .geometry import Json, rounded
from .model import MODEL

_TOLERANCE = 1e-4
# More than the end of a slot or a fillet, and less than a bore with a keyway.
_LEAST_TURN = math.radians(250)


@dataclass
class _Bore:
    """A stretch of one diameter, from `start` to `end` along its line."""

    radius: float
    start: float
    end: float
    turn: float
    faces: list[Face]


@tool
def find_holes(name: str) -> Json:
    holes = [
        hole
        for solid in geometry.require_solids(MODEL.find(name), name, "finding holes")
        for hole in _holes_in(solid)
    ]
    holes.sort(key=lambda hole: (hole["diameter"], hole["location"]))
    return {"count": len(holes), "holes": holes}


def _holes_in(solid: Shape) -> list[Json]:
    lines: dict[tuple[float, ...], tuple[Axis, list[_Bore]]] = {}
    neighbors: dict[Edge, list[Face]] = {}
    for face in solid.faces():
        for edge in face.edges():
            neighbors.setdefault(edge, []).append(face)
        if face.geom_type == GeomType.CYLINDER and (found := _bore_of(face)):
            key = tuple(rounded(value, 3) for value in (*found[0].position, *found[0].direction))
            lines.setdefault(key, (found[0], []))[1].append(found[1])

    def beside(bore: _Bore) -> set[Face]:
        return {other for face in bore.faces for edge in face.edges() for other in neighbors[edge]}

    holes = []
    for line, pieces in lines.values():
        stacks: list[list[_Bore]] = []
        for bore in _join(pieces):
            if stacks and _continues(stacks[-1][-1], bore, beside(stacks[-1][-1]) & beside(bore)):
                stacks[-1].append(bore)
            else:
                stacks.append([bore])
        for stack in stacks:
            around = set().union(*map(beside, stack))
            holes.append(_describe(line, stack, around))
    return holes


def _bore_of(face: Face) -> tuple[Axis, _Bore] | None:
    """None for a boss, whose material is inside the cylinder."""
    surface = BRepAdaptor_Surface(face.wrapped)
    axis = Axis(surface.Cylinder().Axis())
    u_range = (surface.FirstUParameter(), surface.LastUParameter())
    ends = [
        Vector(surface.Value(sum(u_range) / 2, v))
        for v in (surface.FirstVParameter(), surface.LastVParameter())
    ]
    outward = ends[0] - axis.position
    outward -= axis.direction * outward.dot(axis.direction)
    if face.normal_at(ends[0]).dot(outward) > 0:
        return None
    # One way of writing each line, so that faces on it find each other: downwards, from the
    # point nearest the origin.
    leading = next(value for value in reversed(tuple(axis.direction)) if abs(value) > 1e-6)
    direction = axis.direction * -math.copysign(1, leading)
    line = Axis(axis.position - direction * axis.position.dot(direction), direction)
    start, end = sorted(point.dot(direction) for point in ends)
    return line, _Bore(surface.Cylinder().Radius(), start, end, u_range[1] - u_range[0], [face])


def _join(pieces: list[_Bore]) -> list[_Bore]:
    """Many programs write a cylinder as two halves."""
    bores: list[_Bore] = []
    for piece in sorted(pieces, key=lambda piece: (round(piece.radius, 4), piece.start)):
        last = bores[-1] if bores else None
        if (
            last
            and abs(last.radius - piece.radius) < _TOLERANCE
            and piece.start < last.end - _TOLERANCE
        ):
            last.end = max(last.end, piece.end)
            last.turn += piece.turn
            last.faces += piece.faces
        else:
            bores.append(piece)
    return sorted((bore for bore in bores if bore.turn > _LEAST_TURN), key=lambda bore: bore.start)


def _continues(last: _Bore, bore: _Bore, shared: set[Face]) -> bool:
    """Bores are one hole if they meet, or if only a cone or a crossing hole lies between."""
    bridged = any(face.geom_type != GeomType.PLANE for face in shared)
    return bore.start <= last.end + _TOLERANCE or bridged


def _describe(line: Axis, stack: list[_Bore], around: set[Face]) -> Json:
    bottoms = [
        _bottom(line, stack[0].start, -1, stack[0].radius, around),
        _bottom(line, stack[-1].end, 1, stack[-1].radius, around),
    ]
    is_open = [bottom == "through" for bottom in bottoms]
    wider_at_end = stack[-1].radius > stack[0].radius + _TOLERANCE
    if is_open[1] and (not is_open[0] or wider_at_end):
        line = Axis(line.position, -line.direction)
        stack = [replace(bore, start=-bore.end, end=-bore.start) for bore in reversed(stack)]
        bottoms.reverse()
    radius = min(bore.radius for bore in stack)
    narrowest = [bore for bore in stack if bore.radius < radius + _TOLERANCE]
    mouth = stack[0]
    counterbore = {"diameter": rounded(2 * mouth.radius), "depth": rounded(mouth.end - mouth.start)}
    return {
        "axis": [rounded(value) for value in line.direction],
        "location": [rounded(value) for value in line.position + line.direction * mouth.start],
        "diameter": rounded(2 * radius),
        "depth": rounded(narrowest[-1].end - narrowest[0].start),
        "bottom": bottoms[1],
        "cbore": None if mouth is narrowest[0] else counterbore,
    }


def _bottom(line: Axis, at: float, way: int, radius: float, around: set[Face]) -> str:
    """What closes the hole beyond `at`: a face next to its wall that the axis runs into."""
    start = line.position + line.direction * (at - way * _TOLERANCE)
    onward = Edge.make_line(start, start + line.direction * way * radius * 4)
    for face in around:
        if face.distance_to(onward) < _TOLERANCE:
            kinds = {GeomType.PLANE: "flat", GeomType.CONE: "drill_point"}
            return kinds.get(face.geom_type, "unknown")
    return "through"
