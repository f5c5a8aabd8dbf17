//! Fits the model into the picture.

use glam::{Mat3, Vec2, Vec3};

use crate::scene::{SMALLEST_EXTENT, Scene};
use crate::view::View;

/// Maps the model to pixels: x to the right, y down, and z towards the viewer, all at one scale.
pub(crate) struct Camera {
    rotation: Mat3,
    /// Pixels to a millimeter.
    pub scale: f32,
    /// The model's axes that run across and up the picture, when it is seen square on.
    pub square_on: Option<[usize; 2]>,
    /// How far the bounding box reaches from its middle, in pixels.
    pub reach: Vec3,
}

/// Where the middle of the model goes. Margins hold the title, the dimensions and the rulers.
pub(crate) const CENTER: Vec2 = Vec2::new(384.0, 312.0);
const ROOM: Vec2 = Vec2::new(296.0, 224.0);

impl Camera {
    pub(crate) fn new(scene: &Scene, view: &View) -> Self {
        let [right, up, toward] = view.basis();
        let rotation = Mat3::from_cols(right, -up, toward).transpose();
        let half = ((scene.max - scene.min) / 2.0).as_vec3();
        let reach = rotation.abs() * half;
        // A line seen end on has no size in the picture, and must not be magnified without end.
        let least = (half.max_element() * 1e-3).max(SMALLEST_EXTENT);
        let scale = (ROOM / reach.truncate().max(Vec2::splat(least))).min_element();
        let along = |direction: Vec3| (0..3).find(|&axis| direction[axis].abs() > 0.999_999);
        let square_on = along(right).zip(along(up)).map(<[usize; 2]>::from);
        Self { rotation, scale, square_on, reach: reach * scale }
    }

    pub(crate) fn point(&self, point: Vec3) -> Vec3 {
        self.rotation * point * self.scale + CENTER.extend(0.0)
    }

    pub(crate) fn direction(&self, direction: Vec3) -> Vec3 {
        self.rotation * direction
    }
}
