//! What a caller asks to see.

use std::fmt;

use glam::Vec3;

/// Where the camera stands, and how the model is cut.
#[derive(Clone, Copy, Debug, Default)]
pub struct View {
    pub direction: Direction,
    /// Degrees about the view's up direction, anticlockwise as seen from above.
    pub azimuth: f32,
    /// Degrees towards the view's up direction.
    pub elevation: f32,
    pub clip: Option<Clip>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Direction {
    #[default]
    Iso,
    Top,
    Bottom,
    Front,
    Rear,
    Left,
    Right,
}

/// A plane square to an axis, which removes one side of the model.
#[derive(Clone, Copy, Debug)]
pub struct Clip {
    pub axis: Axis,
    /// The plane's coordinate; the middle of the model if there is none.
    pub at: Option<f64>,
    pub keep_positive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    X,
    Y,
    Z,
}

/// A part's name in the legend, and its color.
#[derive(Clone, Debug)]
pub struct Style {
    pub name: String,
    pub color: Color,
}

/// Red, green and blue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Color(pub [u8; 3]);

impl View {
    /// Whether there is a cut, and the camera is on the side from which it can be seen.
    pub fn faces_cut(&self) -> bool {
        self.clip.is_some_and(|clip| self.basis()[2].dot(clip.outward()) > 1e-3)
    }

    /// Unit vectors to the right, upwards and towards the camera.
    pub(crate) fn basis(&self) -> [Vec3; 3] {
        let (toward, up) = match self.direction {
            Direction::Iso => (Vec3::ONE.normalize(), Vec3::Z),
            Direction::Top => (Vec3::Z, Vec3::Y),
            Direction::Bottom => (Vec3::NEG_Z, Vec3::NEG_Y),
            Direction::Front => (Vec3::NEG_Y, Vec3::Z),
            Direction::Rear => (Vec3::Y, Vec3::Z),
            Direction::Left => (Vec3::NEG_X, Vec3::Z),
            Direction::Right => (Vec3::X, Vec3::Z),
        };
        let toward = toward.rotate_axis(up, (self.azimuth % 360.0).to_radians());
        let right = up.cross(toward).normalize();
        let toward = toward.rotate_axis(right, -(self.elevation % 360.0).to_radians());
        [right, toward.cross(right), toward]
    }
}

impl Clip {
    /// The normal of the cut face, which points at the removed side.
    pub(crate) fn outward(&self) -> Vec3 {
        Vec3::AXES[self.axis as usize] * if self.keep_positive { -1.0 } else { 1.0 }
    }
}

impl Color {
    /// Reads a CSS color, such as `steelblue` or `#4682b4`.
    pub fn parse(text: &str) -> Option<Self> {
        let [red, green, blue, _] = csscolorparser::parse(text).ok()?.to_rgba8();
        Some(Self([red, green, blue]))
    }

    /// The default color of a part. Red is left out, since it marks overlaps in a section.
    pub fn nth(index: usize) -> Self {
        const PALETTE: [[u8; 3]; 8] = [
            [150, 194, 236],
            [246, 190, 116],
            [156, 214, 156],
            [204, 172, 232],
            [240, 226, 128],
            [128, 216, 212],
            [238, 178, 204],
            [198, 202, 208],
        ];
        Self(PALETTE[index % PALETTE.len()])
    }

    pub(crate) fn scaled(self, factor: f32) -> Self {
        Self(self.0.map(|channel| (f32::from(channel) * factor) as u8))
    }
}

impl fmt::Display for Color {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [red, green, blue] = self.0;
        write!(formatter, "#{red:02x}{green:02x}{blue:02x}")
    }
}

impl fmt::Display for Axis {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(["x", "y", "z"][*self as usize])
    }
}

impl fmt::Display for Direction {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}
