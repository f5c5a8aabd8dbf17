"""Finds the thinnest wall, by casting rays into the material from points on each face."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from build123d import Shape
from OCP.BRepGProp import BRepGProp_Face
from OCP.gp import gp_Dir, gp_Lin, gp_Pnt, gp_Pnt2d, gp_Vec
from OCP.IntCurvesFace import IntCurvesFace_ShapeIntersector
from OCP.IntTools import IntTools_FClass2d
from OCP.TopAbs import TopAbs_IN

from . import CadError, geometry

# A ray must leave within 30° of square. Otherwise every sharp corner would be a wall of no width.
_OPPOSED = math.cos(math.radians(30))
_REFINED = 12


class _Probe(NamedTuple):
    thickness: float
    u: float
    v: float


def thinnest_wall(solids: list[Shape]) -> float:
    thinnest = min(_thinnest(solid) for solid in solids)
    if math.isinf(thinnest):
        raise CadError("No two faces lie opposite each other, so the shape has no wall to measure.")
    return thinnest


def _thinnest(solid: Shape) -> float:
    rays = IntCurvesFace_ShapeIntersector()
    rays.Load(solid.wrapped, 1e-7)
    reach = math.hypot(*geometry.bounds(solid).size) + 1
    faces = solid.faces()
    steps = 7 if len(faces) < 200 else 3
    walls = [_Wall(face.wrapped, rays, reach, steps) for face in faces]
    starts = [(min(probes), wall) for wall in walls if (probes := list(wall.survey()))]
    starts.sort(key=lambda start: start[0])
    return min((wall.descend(probe) for probe, wall in starts[:_REFINED]), default=math.inf)


class _Wall:
    def __init__(self, face: Any, rays: Any, reach: float, steps: int) -> None:
        self.surface = BRepGProp_Face(face)
        self.outline = IntTools_FClass2d(face, 1e-7)
        self.rays, self.reach, self.steps = rays, reach, steps
        self.u_low, self.u_high, self.v_low, self.v_high = self.surface.Bounds()

    def survey(self) -> Iterator[_Probe]:
        """A thin ring can slip between the points of a coarse grid, so finer ones follow."""
        for steps in (self.steps, 15, 45):
            shares = [(step + 0.5) / steps for step in range(steps)]
            probes = [probe for u in shares for v in shares if (probe := self.probe(u, v))]
            if probes:
                yield from (probe for probe in probes if math.isfinite(probe.thickness))
                return

    def descend(self, best: _Probe) -> float:
        stride = 0.5 / self.steps
        for _ in range(200):
            moves = ((stride, 0), (-stride, 0), (0, stride), (0, -stride))
            probes = filter(None, (self.probe(best.u + du, best.v + dv) for du, dv in moves))
            nearby = min(probes, default=best)
            if nearby.thickness < best.thickness - 1e-9:
                best = nearby
            elif (stride := stride / 2) < 1e-6:
                break
        return best.thickness

    def probe(self, u: float, v: float) -> _Probe | None:
        """`u` and `v` run from 0 to 1 over the face. None means that the point is off it."""
        at = (
            self.u_low + (self.u_high - self.u_low) * u,
            self.v_low + (self.v_high - self.v_low) * v,
        )
        if self.outline.Perform(gp_Pnt2d(*at)) != TopAbs_IN:
            return None
        point, normal = gp_Pnt(), gp_Vec()
        self.surface.Normal(*at, point, normal)
        if normal.Magnitude() < 1e-12:
            return None
        return _Probe(self._cast(point, normal.Reversed().Normalized()), u, v)

    def _cast(self, point: Any, inward: Any) -> float:
        rays = self.rays
        rays.Perform(gp_Lin(point, gp_Dir(inward)), 1e-5, self.reach)
        hit = min(range(1, rays.NbPnt() + 1), key=rays.WParameter, default=None)
        if hit is None:
            return math.inf
        normal = gp_Vec()
        far_side = BRepGProp_Face(rays.Face(hit))
        far_side.Normal(rays.UParameter(hit), rays.VParameter(hit), gp_Pnt(), normal)
        opposed = normal.Dot(inward) >= _OPPOSED * normal.Magnitude()
        return float(rays.WParameter(hit)) if opposed else math.inf
