//! Turns a scene into the flat facets, lines and cut faces of one view.

use glam::Vec3;

use crate::RenderError;
use crate::camera::Camera;
use crate::mesh::{EdgeKind, Mesh};
use crate::scene::Scene;
use crate::section::Plane;
use crate::view::{Color, Style, View};

/// All coordinates are the camera's.
#[derive(Default)]
pub(crate) struct Projection {
    pub facets: Vec<Facet>,
    pub lines: Vec<Line>,
    pub caps: Vec<Cap>,
    /// One for each part.
    pub colors: Vec<Color>,
}

pub(crate) struct Facet {
    pub points: [Vec3; 3],
    /// Brightness at each point, from 0 to 1.
    pub shades: [f32; 3],
    /// On the viewer's side.
    pub normal: Vec3,
    pub part: u32,
}

pub(crate) struct Line {
    pub ends: [Vec3; 2],
    pub faint: bool,
    pub part: u32,
}

/// The cut face of one part.
pub(crate) struct Cap {
    pub loops: Vec<[Vec3; 2]>,
    /// A facet with no area, which gives the cap's plane and part.
    pub facet: usize,
    pub faces_viewer: bool,
}

impl Projection {
    pub(crate) fn new(
        scene: &Scene,
        view: &View,
        camera: &Camera,
        styles: &[Style],
    ) -> Result<Self, RenderError> {
        let plane = view.clip.map(|clip| Plane::new(scene, &clip)).transpose()?;
        let mut projection = Self::default();
        for (index, mesh) in scene.parts.iter().enumerate() {
            let color = styles.get(index).map_or(Color::nth(index), |style| style.color);
            projection.colors.push(color);
            let part = Part { mesh, index: index as u32, camera, plane: plane.as_ref() };
            let toward = view.basis()[2];
            let facing: Vec<f32> = mesh.normals.iter().map(|normal| normal.dot(toward)).collect();
            part.add_facets(&facing, &mut projection.facets);
            part.add_lines(&facing, &mut projection.lines);
            part.add_section(&mut projection);
        }
        Ok(projection)
    }
}

/// From above and to the left, so that no two sides of a box get the same shade.
const LIGHT: Vec3 = Vec3::new(-0.35, -0.6, 0.72);
/// Below this, a triangle is seen edge on.
const EDGE_ON: f32 = 1e-4;

struct Part<'a> {
    mesh: &'a Mesh,
    index: u32,
    camera: &'a Camera,
    plane: Option<&'a Plane>,
}

impl Part<'_> {
    fn add_facets(&self, facing: &[f32], facets: &mut Vec<Facet>) {
        for (triangle, &facing) in facing.iter().enumerate() {
            if facing.abs() < EDGE_ON || (facing < 0.0 && self.mesh.solid) {
                continue;
            }
            let turned = |normal: Vec3| self.camera.direction(normal) * facing.signum();
            let normal = turned(self.mesh.normals[triangle]);
            let points = self.mesh.points(triangle);
            let corners = [0, 1, 2].map(|corner| {
                let normal = turned(self.mesh.corner_normals[triangle * 3 + corner]);
                let point = self.camera.point(points[corner]);
                (point, self.shade(point, normal))
            });
            let mut add = |corners: [(Vec3, f32); 3]| {
                let (points, shades) = (corners.map(|pair| pair.0), corners.map(|pair| pair.1));
                facets.push(Facet { points, shades, normal, part: self.index });
            };
            match self.plane {
                Some(plane) if !points.iter().all(|&point| plane.keeps(point)) => {
                    let polygon = cut_triangle(plane, points, corners);
                    for fan in 2..polygon.len() {
                        add([polygon[0], polygon[fan - 1], polygon[fan]]);
                    }
                }
                _ => add(corners),
            }
        }
    }

    fn shade(&self, point: Vec3, normal: Vec3) -> f32 {
        let lit = (0.6 + 0.44 * normal.dot(LIGHT)).clamp(0.3, 1.0);
        if self.camera.square_on.is_none() {
            return lit;
        }
        // Seen square on, a pocket and a boss face the same way, so the farther is made darker.
        lit * (0.95 + 0.13 * point.z / self.camera.reach.z.max(1.0))
    }

    fn add_lines(&self, facing: &[f32], lines: &mut Vec<Line>) {
        let edges = self.mesh.edges.iter().filter_map(|edge| {
            let [first, second] = edge.triangles.map(|triangle| triangle as usize);
            let silhouette = (facing[first] > EDGE_ON) != (facing[second] > EDGE_ON)
                && self.mesh.normals[first] != Vec3::ZERO
                && self.mesh.normals[second] != Vec3::ZERO;
            let faint = edge.kind == EdgeKind::Tangent && !silhouette;
            (silhouette || edge.kind != EdgeKind::Smooth)
                .then(|| (edge.ends.map(|end| self.mesh.positions[end as usize]), faint))
        });
        for (ends, faint) in edges.chain(self.mesh.segments.iter().map(|&ends| (ends, false))) {
            if let Some(ends) = self.plane.map_or(Some(ends), |plane| plane.cut_segment(ends)) {
                lines.push(Line { ends: self.project(ends), faint, part: self.index });
            }
        }
    }

    fn add_section(&self, projection: &mut Projection) {
        let Some(plane) = self.plane else { return };
        let outline = plane.outline(self.mesh);
        for &ends in outline.loops.iter().chain(&outline.open) {
            let ends = self.project(ends);
            projection.lines.push(Line { ends, faint: false, part: self.index });
        }
        let normal = self.camera.direction(plane.outward);
        if outline.loops.is_empty() || normal.z.abs() < EDGE_ON {
            return;
        }
        projection.caps.push(Cap {
            loops: outline.loops.iter().map(|&ends| self.project(ends)).collect(),
            facet: projection.facets.len(),
            faces_viewer: normal.z > 0.0,
        });
        projection.facets.push(Facet {
            points: [self.camera.point(plane.origin()); 3],
            shades: [1.0; 3],
            normal: normal * normal.z.signum(),
            part: self.index,
        });
    }

    fn project(&self, ends: [Vec3; 2]) -> [Vec3; 2] {
        ends.map(|end| self.camera.point(end))
    }
}

/// The kept part of the triangle at `points`, whose projected and shaded form is `corners`.
fn cut_triangle(plane: &Plane, points: [Vec3; 3], corners: [(Vec3, f32); 3]) -> Vec<(Vec3, f32)> {
    let between = |kept: usize, removed: usize| {
        let share = plane.crossing(points[kept], points[removed]);
        let (from, to) = (corners[kept], corners[removed]);
        (from.0.lerp(to.0, share), from.1 + (to.1 - from.1) * share)
    };
    let mut polygon = Vec::new();
    for (this, next) in [(0, 1), (1, 2), (2, 0)] {
        match (plane.keeps(points[this]), plane.keeps(points[next])) {
            (true, true) => polygon.push(corners[this]),
            (true, false) => polygon.extend([corners[this], between(this, next)]),
            (false, true) => polygon.push(between(next, this)),
            (false, false) => {}
        }
    }
    polygon
}
