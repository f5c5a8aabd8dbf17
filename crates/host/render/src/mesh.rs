//! Joins loose triangles into a surface, and finds its edges and normals.

use foldhash::{HashMap, HashMapExt};
use glam::Vec3;

#[derive(Debug, Default)]
pub(crate) struct Mesh {
    pub positions: Vec<Vec3>,
    pub triangles: Vec<[u32; 3]>,
    /// One for each triangle.
    pub normals: Vec<Vec3>,
    /// Three for each triangle, blended with its neighbors' on the same smooth face.
    pub corner_normals: Vec<Vec3>,
    pub edges: Vec<Edge>,
    /// Curves that bound no face.
    pub segments: Vec<[Vec3; 2]>,
    /// Closed and wound outwards, so that the back of a triangle can never be seen.
    pub solid: bool,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Edge {
    pub ends: [u32; 2],
    pub triangles: [u32; 2],
    pub kind: EdgeKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum EdgeKind {
    /// A crease or a border.
    Sharp,
    /// Where one face runs smoothly into another, as at a fillet.
    Tangent,
    /// Inside a face: drawn only where it is a silhouette.
    Smooth,
}

impl Mesh {
    /// `faces` tells which face each of the triangles in `corners` belongs to.
    pub(crate) fn new(corners: &[[Vec3; 3]], faces: &[u32], segments: Vec<[Vec3; 2]>) -> Self {
        let mut mesh = Self { segments, ..Self::default() };
        let faces = mesh.weld(corners, faces);
        let smooth_corners = mesh.find_edges(&faces);
        mesh.blend_normals(smooth_corners);
        mesh
    }

    pub(crate) fn bytes(&self) -> usize {
        size_of_val(&*self.positions)
            + size_of_val(&*self.triangles)
            + size_of_val(&*self.normals)
            + size_of_val(&*self.corner_normals)
            + size_of_val(&*self.edges)
            + size_of_val(&*self.segments)
    }

    pub(crate) fn points(&self, triangle: usize) -> [Vec3; 3] {
        self.triangles[triangle].map(|vertex| self.positions[vertex as usize])
    }

    /// Returns the faces of the triangles that are kept: those with three different corners.
    fn weld(&mut self, corners: &[[Vec3; 3]], faces: &[u32]) -> Vec<u32> {
        let mut known = HashMap::with_capacity(corners.len() / 2);
        let mut kept = Vec::with_capacity(faces.len());
        for (points, &face) in corners.iter().zip(faces) {
            let [a, b, c] = points.map(|point| {
                let [x, y, z] = point.to_array().map(f32::to_bits);
                *known.entry((x, y, z)).or_insert_with(|| {
                    self.positions.push(point);
                    self.positions.len() as u32 - 1
                })
            });
            if a != b && b != c && c != a {
                let [first, second, third] = points.map(|point| point.as_dvec3());
                let normal = (second - first).cross(third - first).normalize_or_zero();
                self.triangles.push([a, b, c]);
                self.normals.push(normal.as_vec3());
                kept.push(face);
            }
        }
        kept
    }

    /// Returns the sets of corners that share a normal.
    fn find_edges(&mut self, faces: &[u32]) -> Sets {
        let vertices = self.triangles.as_flattened();
        let mut sets = Sets::new(vertices.len());
        let mut closed = true;
        for sides in sorted_sides(vertices, self.positions.len())
            .chunk_by(|first, second| first.ends == second.ends)
        {
            let (first, second) =
                (sides[0].corner as usize, sides[sides.len() - 1].corner as usize);
            let forwards =
                sides.iter().filter(|side| vertices[side.corner as usize] == side.ends[0]);
            let balanced = forwards.count() * 2 == sides.len();
            closed &= balanced;
            let (normal, other) = (self.normals[first / 3], self.normals[second / 3]);
            let has_area = normal != Vec3::ZERO && other != Vec3::ZERO;
            let cosine = if has_area { normal.dot(other) } else { 1.0 };
            let kind = if sides.len() != 2 || !balanced || cosine < CREASE_COSINE {
                EdgeKind::Sharp
            } else if faces[first / 3] == faces[second / 3] {
                sets.join(first, next_corner(second));
                sets.join(next_corner(first), second);
                EdgeKind::Smooth
            } else if cosine < TANGENT_COSINE {
                EdgeKind::Sharp
            } else {
                EdgeKind::Tangent
            };
            if kind != EdgeKind::Smooth || normal != other {
                let triangles = [first as u32 / 3, second as u32 / 3];
                self.edges.push(Edge { ends: sides[0].ends, triangles, kind });
            }
        }
        self.solid = closed && self.signed_volume() > 0.0;
        sets
    }

    fn blend_normals(&mut self, mut sets: Sets) {
        let mut normals = vec![Vec3::ZERO; self.triangles.len() * 3];
        for (triangle, &normal) in self.normals.iter().enumerate() {
            let points = self.points(triangle);
            let sides = [0, 1, 2].map(|side| points[(side + 1) % 3] - points[side]);
            let area = sides[0].cross(sides[1]).length();
            let sides = sides.map(Vec3::normalize_or_zero);
            for corner in 0..3 {
                // By area, so that a flat stays flat beside a fillet; by angle, so that the way a
                // strip was split into triangles does not show.
                let angle = 1.0 + sides[corner].dot(sides[(corner + 2) % 3]);
                normals[sets.root(triangle * 3 + corner)] += normal * (area * angle);
            }
        }
        // A set's root is its lowest corner, so it is finished before the others read it.
        for corner in 0..normals.len() {
            let root = sets.root(corner);
            normals[corner] = if root == corner {
                normals[corner].normalize_or(self.normals[corner / 3])
            } else {
                normals[root]
            };
        }
        self.corner_normals = normals;
    }

    fn signed_volume(&self) -> f64 {
        let tetrahedra = (0..self.triangles.len()).map(|triangle| self.points(triangle));
        tetrahedra.map(|[a, b, c]| f64::from(a.dot(b.cross(c)))).sum()
    }
}

/// Disjoint sets of indices, each named by its lowest.
pub(crate) struct Sets(Vec<u32>);

impl Sets {
    pub(crate) fn new(count: usize) -> Self {
        Self((0..count as u32).collect())
    }

    pub(crate) fn root(&mut self, mut index: usize) -> usize {
        while self.0[index] as usize != index {
            self.0[index] = self.0[self.0[index] as usize];
            index = self.0[index] as usize;
        }
        index
    }

    pub(crate) fn join(&mut self, first: usize, second: usize) {
        let (first, second) = (self.root(first), self.root(second));
        self.0[first.max(second)] = first.min(second) as u32;
    }
}

/// 35°: more than any step of a meshed curve, and less than a chamfer.
const CREASE_COSINE: f32 = 0.819;
/// 12°: the facets on either side of a tangent edge each lean a little away from it.
const TANGENT_COSINE: f32 = 0.978;

/// The side of a triangle that starts at `corner`. The lower of its `ends` comes first.
#[derive(Clone, Copy, Default)]
struct Side {
    ends: [u32; 2],
    corner: u32,
}

/// A counting sort on the lower end, which beats a hash table on meshes that outgrow the cache.
fn sorted_sides(vertices: &[u32], vertex_count: usize) -> Vec<Side> {
    let side = |corner: usize| {
        let (from, to) = (vertices[corner], vertices[next_corner(corner)]);
        Side { ends: [from.min(to), from.max(to)], corner: corner as u32 }
    };
    let mut starts = vec![0u32; vertex_count + 1];
    for corner in 0..vertices.len() {
        starts[side(corner).ends[0] as usize + 1] += 1;
    }
    for vertex in 0..vertex_count {
        starts[vertex + 1] += starts[vertex];
    }
    let mut sides = vec![Side::default(); vertices.len()];
    for side in (0..vertices.len()).map(side) {
        let slot = &mut starts[side.ends[0] as usize];
        sides[*slot as usize] = side;
        *slot += 1;
    }
    for bucket in sides.chunk_by_mut(|first, second| first.ends[0] == second.ends[0]) {
        bucket.sort_unstable_by_key(|side| side.ends[1]);
    }
    sides
}

fn next_corner(corner: usize) -> usize {
    if corner % 3 == 2 { corner - 2 } else { corner + 1 }
}
