//! Cuts meshes with a plane.

use foldhash::{HashMap, HashMapExt};
use glam::Vec3;

use crate::RenderError;
use crate::mesh::{Mesh, Sets};
use crate::scene::{SMALLEST_EXTENT, Scene};
use crate::view::Clip;

pub(crate) struct Plane {
    /// Points at the removed side.
    pub outward: Vec3,
    offset: f32,
}

/// Where the plane meets one part.
pub(crate) struct Outline {
    /// Segments of closed loops, all running the same way around the material.
    pub loops: Vec<[Vec3; 2]>,
    /// Segments through an open surface, which has no inside to fill.
    pub open: Vec<[Vec3; 2]>,
}

/// The coordinate at which `clip` cuts the scene.
pub(crate) fn position(scene: &Scene, clip: &Clip) -> f64 {
    clip.at.unwrap_or(scene.middle()[clip.axis as usize])
}

impl Plane {
    pub(crate) fn new(scene: &Scene, clip: &Clip) -> Result<Self, RenderError> {
        let (axis, at) = (clip.axis as usize, position(scene, clip));
        let (min, max) = (scene.min[axis], scene.max[axis]);
        let remains = if clip.keep_positive { at < max } else { at > min };
        if !remains {
            let round = |value: f64| (value * 1e4).round() / 1e4 + 0.0;
            let (min, max) = (round(min), round(max));
            return Err(RenderError::CutMisses { axis: clip.axis, at, min, max });
        }
        let outward = clip.outward();
        let extent = ((scene.max - scene.min).max_element() as f32).max(SMALLEST_EXTENT);
        // Cutting a hair deeper decides what becomes of faces that lie in the plane: they go.
        let offset = (at - scene.middle()[axis]) as f32 * outward[axis] - extent * 1e-5;
        Ok(Self { outward, offset: offset.min(extent * 8.0) })
    }

    pub(crate) fn origin(&self) -> Vec3 {
        self.outward * self.offset
    }

    pub(crate) fn keeps(&self, point: Vec3) -> bool {
        self.height(point) <= 0.0
    }

    /// How far along the way from a kept point to a removed one the plane lies.
    pub(crate) fn crossing(&self, kept: Vec3, removed: Vec3) -> f32 {
        self.height(kept) / (self.height(kept) - self.height(removed))
    }

    pub(crate) fn cut_segment(&self, [from, to]: [Vec3; 2]) -> Option<[Vec3; 2]> {
        match (self.keeps(from), self.keeps(to)) {
            (true, true) => Some([from, to]),
            (true, false) => Some([from, from.lerp(to, self.crossing(from, to))]),
            (false, true) => Some([to.lerp(from, self.crossing(to, from)), to]),
            (false, false) => None,
        }
    }

    pub(crate) fn outline(&self, mesh: &Mesh) -> Outline {
        let mut points = Vec::new();
        let mut known = HashMap::new();
        let mut point_between = |kept: u32, removed: u32| {
            *known.entry((kept, removed)).or_insert_with(|| {
                let [kept, removed] = [kept, removed].map(|end| mesh.positions[end as usize]);
                points.push(kept.lerp(removed, self.crossing(kept, removed)));
                points.len() - 1
            })
        };
        let mut segments = Vec::new();
        for triangle in &mesh.triangles {
            let kept = triangle.map(|vertex| self.keeps(mesh.positions[vertex as usize]));
            let leaves = (0..3).find(|&side| kept[side] && !kept[(side + 1) % 3]);
            let returns = (0..3).find(|&side| !kept[side] && kept[(side + 1) % 3]);
            if let (Some(leaves), Some(returns)) = (leaves, returns) {
                segments.push([
                    point_between(triangle[leaves], triangle[(leaves + 1) % 3]),
                    point_between(triangle[(returns + 1) % 3], triangle[returns]),
                ]);
            }
        }
        split_loops(&points, &segments)
    }

    fn height(&self, point: Vec3) -> f32 {
        point.dot(self.outward) - self.offset
    }
}

/// A chain of segments is closed when as many leave each of its points as arrive there.
fn split_loops(points: &[Vec3], segments: &[[usize; 2]]) -> Outline {
    let mut chains = Sets::new(points.len());
    let mut balance = vec![0i32; points.len()];
    for &[from, to] in segments {
        chains.join(from, to);
        balance[from] += 1;
        balance[to] -= 1;
    }
    let mut is_open = vec![false; points.len()];
    for point in (0..points.len()).filter(|&point| balance[point] != 0) {
        is_open[chains.root(point)] = true;
    }
    let mut outline = Outline { loops: Vec::new(), open: Vec::new() };
    for segment in segments {
        let list =
            if is_open[chains.root(segment[0])] { &mut outline.open } else { &mut outline.loops };
        list.push(segment.map(|end| points[end]));
    }
    outline
}
