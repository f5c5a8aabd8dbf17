"""Measures one shape, or one against another."""

import math
from typing import Any

from build123d import Compound, Shape
from OCP.BRepAlgoAPI import BRepAlgoAPI_Common
from OCP.BRepCheck import BRepCheck_Analyzer
from OCP.BRepExtrema import BRepExtrema_DistShapeShape

from . import CadError, geometry, thickness, tool
from .geometry import Json, by_axis, rounded
from .model import MODEL

# A common volume under this, in mm³, is the noise of two faces that touch.
_LEAST_VOLUME = 1e-6


@tool
def measure(query: str, name: str, other: str) -> Json:
    shape = MODEL.find(name)
    if query == "clearance":
        if not other:
            raise CadError(f"clearance requires object_name2. Registered: {list(MODEL.objects)}")
        return {query: _clearance(name, other)}
    if query == "volume":
        return {query: _precise(geometry.volume(shape))}
    if query == "area":
        return {query: _precise(shape.area)}
    if query == "min_wall_thickness":
        solids = geometry.require_solids(shape, name, "a wall thickness")
        return {query: rounded(thickness.thinnest_wall(solids), 6)}
    if query == "topology":
        return geometry.topology(shape)
    box = geometry.bounds(shape)
    if query == "bounding_box":
        sizes = by_axis(box.size, "size", places=6)
        return {**box.limits(), **sizes, "center": by_axis(box.center, places=6)}
    return {
        "volume": rounded(geometry.volume(shape)),
        "area": rounded(shape.area),
        **geometry.topology(shape),
        "bbox": by_axis(box.size, "size"),
        "center": by_axis(box.center),
    }


@tool
def interference(first: str, second: str) -> Json:
    common = _common(first, second)
    volume = geometry.volume(common)
    if volume <= _LEAST_VOLUME:
        return {"interferes": False, "volume": 0.0}
    limits = geometry.bounds(common).limits()
    return {"interferes": True, "volume": _precise(volume), "bounds": limits}


@tool
def fit(first: str, second: str) -> Json:
    shared = geometry.volume(_common(first, second))
    outside = [geometry.volume(MODEL.named(name)) - shared for name in (first, second)]
    inside = [volume <= max(_LEAST_VOLUME, shared * 1e-7) for volume in outside]
    distance = _distance(first, second)
    if shared > _LEAST_VOLUME:
        status = "containing" if any(inside) else "interpenetrating"
    else:
        status = "touching" if distance < 1e-6 else "apart"
    containment = "a_in_b" if inside[0] else "b_in_a" if inside[1] else "neither"
    return {
        "clearance": distance,
        "status": status,
        "containment": containment if status == "containing" else "neither",
        "intersection_volume": rounded(shared, 6),
        "a_volume_outside_b": rounded(outside[0], 6),
        "b_volume_outside_a": rounded(outside[1], 6),
    }


@tool
def compare(first: str, second: str) -> Json:
    a, b = _side(first), _side(second)
    delta = {
        "volume": rounded(b["volume"] - a["volume"]),
        **{key: b[key] - a[key] for key in ("faces", "edges", "vertices")},
        "bbox": [rounded(new - old) for old, new in zip(a["bbox"], b["bbox"], strict=True)],
        "center_offset": rounded(math.dist(a["center"].values(), b["center"].values())),
    }
    return {"a": a, "b": b, "delta": delta}


def common_part(first: Shape, second: Shape) -> Shape:
    operation = BRepAlgoAPI_Common(first.wrapped, second.wrapped)
    if not operation.IsDone() or operation.Shape().IsNull():
        raise CadError(
            "The boolean failed, so the answer is not known. Try validate on the shapes."
        )
    return geometry.wrap(operation.Shape())


def _side(name: str) -> Json:
    shape = MODEL.named(name)
    center = by_axis(geometry.bounds(shape).center)
    return {"name": name, **geometry.describe(shape), "center": center}


def _common(first: str, second: str) -> Shape:
    """Solid by solid, since a boolean cannot take an assembly whose own parts touch."""
    shapes = {name: MODEL.named(name) for name in (first, second)}
    solids = {name: geometry.require_solids(s, name, "a boolean") for name, s in shapes.items()}
    boxes = {name: [geometry.bounds(solid) for solid in each] for name, each in solids.items()}
    pieces: list[Shape] = []
    for one, box in zip(solids[first], boxes[first], strict=True):
        for other, other_box in zip(solids[second], boxes[second], strict=True):
            if all(
                max(box.low[i], other_box.low[i]) < min(box.high[i], other_box.high[i])
                for i in range(3)
            ):
                _require_sound(one, first)
                _require_sound(other, second)
                pieces.extend(common_part(one, other).solids())
    return Compound(pieces)


def _require_sound(solid: Shape, name: str) -> None:
    # Given a broken solid, the boolean reports success and returns nothing, or nonsense.
    if not BRepCheck_Analyzer(solid.wrapped).IsValid() or geometry.volume(solid) <= 0:
        raise CadError(
            f"The boolean cannot be trusted: object '{name}' is not a valid solid. "
            "validate says why."
        )


def _clearance(first: str, second: str) -> float:
    distance = _distance(first, second)
    one, other = MODEL.find(first), MODEL.find(second)
    return 0.0 if distance == 0 or _buried(one, other) or _buried(other, one) else distance


def _distance(first: str, second: str) -> float:
    """Between the two surfaces."""
    surfaces: list[Any] = []
    for name in (first, second):
        shape = MODEL.find(name)
        geometry.require_exact(shape, name, "a distance")
        if geometry.is_empty(shape):
            raise CadError(f"{geometry.title(name)} is empty, so it has no distance to another.")
        surfaces.append(Compound([shape]).wrapped)
    extrema = BRepExtrema_DistShapeShape(*surfaces)
    if not extrema.IsDone():
        raise CadError("The distance could not be found. Try validate on the shapes.")
    return rounded(extrema.Value(), 9)


def _buried(shape: Shape, around: Shape) -> bool:
    points = [tuple(body.vertices()[0]) for body in shape.solids() or [shape]]
    return any(solid.is_inside(point) for solid in around.solids() for point in points)


def _precise(value: float) -> float:
    return float(f"{value:.12g}")
