"""Goes between shapes and arrays of triangles."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from build123d import Compound, Shape
from numpy.typing import NDArray
from OCP.BRep import BRep_Builder, BRep_Tool
from OCP.BRepBuilderAPI import BRepBuilderAPI_MakeShapeOnMesh
from OCP.BRepMesh import BRepMesh_IncrementalMesh
from OCP.RWStl import RWStl
from OCP.StlAPI import StlAPI_Writer
from OCP.TopAbs import TopAbs_FACE
from OCP.TopLoc import TopLoc_Location
from OCP.TopoDS import TopoDS_Face, TopoDS_Shell, TopoDS_Solid
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from . import geometry

Array = NDArray[Any]

STL_HEADER = 84
STL_RECORD = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("spare", "<u2")])
# Up to here each triangle becomes a face, so that booleans work. Beyond, that takes too long.
MAX_FACETS = 20_000


def tessellate(shape: Shape, deflection: float, angle: float) -> list[int]:
    """Meshes the shape in place, and returns each face's number of triangles."""
    faces = [geometry.as_face(face) for face in geometry.explore(shape, TopAbs_FACE)]
    if faces:
        BRepMesh_IncrementalMesh(shape.wrapped, deflection, False, angle, len(faces) > 50)
    meshes = (BRep_Tool.Triangulation_s(face, TopLoc_Location()) for face in faces)
    return [0 if mesh is None else mesh.NbTriangles() for mesh in meshes]


def stl_of(shape: Shape) -> bytes:
    """The mesh that a shape holds, face after face. Walking it from Python is 100 times slower."""
    writer = StlAPI_Writer()
    writer.ASCIIMode = False
    with tempfile.NamedTemporaryFile(suffix=".stl") as file:
        if not writer.Write(shape.wrapped, file.name):
            raise OSError(f"The mesh could not be written to {file.name}.")
        return Path(file.name).read_bytes()


def triangles_of(shape: Shape, deflection: float = 0.01, angle: float = 0.2) -> Array:
    tessellate(shape, deflection, angle)
    return corners_in(stl_of(shape))


def corners_in(stl: bytes) -> Array:
    return np.frombuffer(stl, STL_RECORD, offset=STL_HEADER)["corners"]


def to_stl(corners: Array) -> bytes:
    records = np.zeros(len(corners), STL_RECORD)
    records["corners"] = corners
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    records["normal"] = normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-30)
    return b"binary STL, mm".ljust(80) + len(records).to_bytes(4, "little") + records.tobytes()


def weld(corners: Array) -> tuple[Array, Array]:
    """Vertices, and triangles as indices. Triangles with two corners in one place are dropped."""
    points = corners.reshape(-1, 3).astype("<f4")
    # Single precision hides a CAD kernel's rounding everywhere but around zero.
    points[np.abs(points) <= np.abs(points).max() * 1e-9] = 0.0
    keys = np.ascontiguousarray(points).view("V12").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    triangles = inverse.reshape(-1, 3)
    return points[first], triangles[(triangles != np.roll(triangles, 1, axis=1)).all(axis=1)]


def edge_uses(triangles: Array) -> Array:
    """How many triangles meet at each edge."""
    following = np.roll(triangles, -1, axis=1)
    keys = np.minimum(triangles, following) << 32 | np.maximum(triangles, following)
    return np.unique(keys, return_counts=True)[1]


def to_shape(vertices: Array, triangles: Array) -> Shape:
    """Solids where the mesh is closed, and shells where it is not."""
    if _is_closed(triangles) and _volume(vertices[triangles]) < 0:
        triangles = triangles[:, ::-1]
    if len(triangles) > MAX_FACETS:
        face = TopoDS_Face()
        BRep_Builder().MakeFace(face, _triangulation(vertices[triangles]))
        if not _is_closed(triangles):
            return geometry.wrap(face)
        return geometry.wrap(_assemble(TopoDS_Solid(), [_assemble(TopoDS_Shell(), [face])]))

    pieces = [(vertices[piece], _is_closed(piece)) for piece in _components(triangles)]
    bodies = [_shell(corners) for corners, closed in pieces if not closed]
    closed_pieces = [corners for corners, closed in pieces if closed]
    solids: list[list[Array]] = []
    for corners in sorted(closed_pieces, key=lambda corners: -abs(_volume(corners))):
        hosts = [solid for solid in solids if _encloses(solid[0], corners)]
        if _volume(corners) >= 0:
            solids.append([corners])
        elif hosts:
            hosts[-1].append(corners)  # Wound inwards, so a cavity.
        else:
            solids.append([corners[:, ::-1]])
    bodies += [_assemble(TopoDS_Solid(), [_shell(c) for c in solid]) for solid in solids]
    shapes = [geometry.wrap(body) for body in bodies]
    return shapes[0] if len(shapes) == 1 else Compound(shapes)


def _is_closed(triangles: Array) -> bool:
    following = np.roll(triangles, -1, axis=1)
    forwards, backwards = triangles << 32 | following, following << 32 | triangles
    return bool(np.array_equal(np.sort(forwards, axis=None), np.sort(backwards, axis=None)))


def _volume(corners: Array) -> float:
    return float(np.linalg.det(corners.astype(float)).sum() / 6)


def _encloses(outer: Array, inner: Array) -> bool:
    axes = (0, 1)
    return bool(
        (outer.min(axes) <= inner.min(axes)).all() & (outer.max(axes) >= inner.max(axes)).all()
    )


def _components(triangles: Array) -> list[Array]:
    size = int(triangles.max()) + 1
    ends = (triangles.ravel(), np.roll(triangles, 1, axis=1).ravel())
    graph = coo_matrix((np.ones(triangles.size), ends), shape=(size, size))
    labels = connected_components(graph, directed=False)[1][triangles[:, 0]]
    return [triangles[labels == label] for label in np.unique(labels)]


def _triangulation(corners: Array) -> Any:
    with tempfile.NamedTemporaryFile(suffix=".stl") as file:
        Path(file.name).write_bytes(to_stl(corners))
        return RWStl.ReadFile_s(file.name)


def _shell(corners: Array) -> Any:
    triangulation = _triangulation(corners)  # The builder only borrows it.
    builder = BRepBuilderAPI_MakeShapeOnMesh(triangulation)
    builder.Build()
    faces = list(geometry.explore(geometry.wrap(builder.Shape()), TopAbs_FACE))
    shell = _assemble(TopoDS_Shell(), faces)
    shell.Closed(BRep_Tool.IsClosed_s(shell))
    return shell


def _assemble(whole: Any, members: list[Any]) -> Any:
    builder = BRep_Builder()
    (builder.MakeShell if isinstance(whole, TopoDS_Shell) else builder.MakeSolid)(whole)
    for member in members:
        builder.Add(whole, member)
    return whole
