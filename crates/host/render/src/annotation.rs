//! Lays out all that surrounds the model: title, legend, dimensions, rulers and axis marker.

use glam::{Vec2, Vec3};
use noto_sans_mono_bitmap::{FontWeight, RasterHeight, get_raster_width};

use crate::camera::{CENTER, Camera};
use crate::scene::Scene;
use crate::view::{Color, Style, View};
use crate::{WIDTH, section};

#[derive(Default)]
pub(crate) struct Annotations {
    pub behind: Vec<Mark>,
    pub in_front: Vec<Mark>,
}

pub(crate) enum Mark {
    Line { ends: [Vec2; 2], width: f32, color: Color },
    Text { top_left: Vec2, text: String, size: RasterHeight, color: Color },
}

impl Annotations {
    pub(crate) fn new(scene: &Scene, view: &View, camera: &Camera, styles: &[Style]) -> Self {
        let mut annotations = Self::default();
        annotations.title(scene, view);
        annotations.legend(styles);
        annotations.dimensions(scene, camera);
        annotations.axis_marker(camera);
        if let Some(axes) = camera.square_on {
            annotations.rulers(scene, camera, axes);
        }
        annotations
    }

    fn title(&mut self, scene: &Scene, view: &View) {
        let [x, y, z] = scene.size().map(number);
        let mut title = format!("{x} × {y} × {z} mm | {}", view.direction);
        for (name, degrees) in [("azimuth", view.azimuth), ("elevation", view.elevation)] {
            if degrees != 0.0 {
                title += &format!(", {name} {}°", number(f64::from(degrees)));
            }
        }
        if let Some(clip) = view.clip {
            let side = if clip.keep_positive { '>' } else { '<' };
            title +=
                &format!(" | {} {side} {}", clip.axis, number(section::position(scene, &clip)));
        }
        let fits = text_size(&title, LARGE).x < WIDTH as f32 - 20.0;
        self.text(Vec2::new(10.0, 6.0), title, if fits { LARGE } else { SMALL }, DARK);
    }

    fn legend(&mut self, styles: &[Style]) {
        let mut corner = Vec2::new(10.0, 28.0);
        for (index, style) in styles.iter().enumerate() {
            let printable = style.name.chars().filter(|letter| !letter.is_control());
            let name: String = printable.take(28).collect();
            let width = text_size(&name, SMALL).x + 30.0;
            if corner.x + width > WIDTH as f32 - 80.0 {
                self.text(corner, format!("+{} more", styles.len() - index), SMALL, DARK);
                break;
            }
            let ends = [corner + Vec2::new(6.0, 8.0), corner + Vec2::new(7.0, 8.0)];
            self.in_front.push(Mark::Line { ends, width: 12.0, color: style.color.scaled(0.9) });
            self.text(corner + Vec2::X * 17.0, name, SMALL, DARK);
            corner.x += width;
        }
    }

    /// Measures the bounding box along its outermost edges, which the model cannot cover.
    fn dimensions(&mut self, scene: &Scene, camera: &Camera) {
        let half = ((scene.max - scene.min) / 2.0).as_vec3();
        let mut taken: Vec<Vec2> = Vec::new();
        for axis in 0..3 {
            let edges =
                box_edges(half, axis).map(|ends| ends.map(|end| camera.point(end).truncate()));
            let projected = camera.direction(Vec3::AXES[axis]).truncate();
            if camera.square_on.is_none() {
                self.behind.extend(edges.map(|ends| Mark::Line { ends, width: 1.0, color: FAINT }));
            }
            if projected.length() < 0.1 || half[axis] * camera.scale < 0.01 {
                continue;
            }
            // Below or to the right, unless a ruler or another dimension is there.
            let mut outward = projected.normalize().perp();
            let upright = outward.y.abs() < 0.01;
            outward *= if upright { outward.x.signum() } else { outward.y.signum() };
            let ruled = camera.square_on.is_some() && !upright;
            if ruled || taken.iter().any(|other| other.dot(outward) > 0.97) {
                outward = -outward;
            }
            taken.push(outward);
            let farther = |a: &[Vec2; 2], b: &[Vec2; 2]| outward.dot(a[0] - b[0]).total_cmp(&0.0);
            let edge = edges.into_iter().max_by(farther).unwrap_or(edges[0]);
            let label = format!("{} {}", NAMES[axis], number(scene.size()[axis]));
            self.dimension(edge, outward, label, COLORS[axis]);
        }
    }

    fn dimension(&mut self, edge: [Vec2; 2], outward: Vec2, label: String, color: Color) {
        let ends = edge.map(|end| end + outward * 14.0);
        self.line(ends, 1.2, color);
        for (end, other) in [(0, 1), (1, 0)] {
            self.line([edge[end] + outward * 3.0, edge[end] + outward * 19.0], 1.0, color);
            let barb = (ends[other] - ends[end]).clamp_length_max(24.0) / 3.0;
            for side in [-0.35, 0.35] {
                self.line([ends[end], ends[end] + barb + barb.perp() * side], 1.2, color);
            }
        }
        let half = text_size(&label, LARGE) / 2.0;
        let center = ends[0].midpoint(ends[1]) + outward * (half.dot(outward.abs()) + 4.0);
        self.text(center - half, label, LARGE, color);
    }

    /// A grid in the model's own coordinates, from which positions can be read.
    fn rulers(&mut self, scene: &Scene, camera: &Camera, axes: [usize; 2]) {
        let (low, high) = (Vec2::new(62.0, 76.0), Vec2::new(704.0, 566.0));
        let widest = |axis: usize| number(scene.middle()[axis].abs().round()).len() as f32;
        let spacing = 44.0f32.max(widest(axes[0]) * 8.0 + 30.0);
        let step = round_step(f64::from(spacing / camera.scale));
        for (along, axis) in axes.into_iter().enumerate() {
            let middle = scene.middle()[axis];
            let scale = f64::from(camera.direction(Vec3::AXES[axis])[along] * camera.scale);
            for tick in -12..=12 {
                let value = ((middle / step).round() + f64::from(tick)) * step;
                let position = (CENTER[along] + ((value - middle) * scale) as f32).floor() + 0.5;
                if !(low[along]..=high[along]).contains(&position) {
                    continue;
                }
                let mut ends = [low, high];
                (ends[0][along], ends[1][along]) = (position, position);
                let color = if value == 0.0 { FAINT.scaled(0.8) } else { FAINT };
                self.behind.push(Mark::Line { ends, width: 1.0, color });
                let label = number(value);
                let size = text_size(&label, SMALL);
                let corner = match along {
                    0 => ends[1] + Vec2::new(-size.x / 2.0, 3.0),
                    _ => ends[0] - Vec2::new(size.x + 4.0, size.y / 2.0),
                };
                self.text(corner, label, SMALL, COLORS[axis]);
            }
        }
    }

    fn axis_marker(&mut self, camera: &Camera) {
        let origin = Vec2::new(752.0, 552.0);
        for axis in 0..3 {
            let direction = camera.direction(Vec3::AXES[axis]).truncate();
            if direction.length() > 0.1 {
                let tip = origin + direction * 26.0;
                self.line([origin, tip], 2.2, COLORS[axis]);
                let corner = tip + direction.normalize() * 11.0 - text_size("X", LARGE) / 2.0;
                self.text(corner, NAMES[axis].to_owned(), LARGE, COLORS[axis]);
            }
        }
    }

    fn line(&mut self, ends: [Vec2; 2], width: f32, color: Color) {
        self.in_front.push(Mark::Line { ends, width, color });
    }

    fn text(&mut self, mut top_left: Vec2, text: String, size: RasterHeight, color: Color) {
        top_left.x = top_left.x.min(WIDTH as f32 - text_size(&text, size).x).max(0.0);
        self.in_front.push(Mark::Text { top_left: top_left.round(), text, size, color });
    }
}

pub(crate) fn text_size(text: &str, size: RasterHeight) -> Vec2 {
    let width = get_raster_width(FontWeight::Regular, size) * text.chars().count();
    Vec2::new(width as f32, size.val() as f32)
}

const NAMES: [&str; 3] = ["X", "Y", "Z"];
const COLORS: [Color; 3] = [Color([176, 24, 24]), Color([8, 112, 32]), Color([24, 56, 200])];
const DARK: Color = Color([16, 16, 16]);
const FAINT: Color = Color([226, 228, 232]);
const LARGE: RasterHeight = RasterHeight::Size20;
const SMALL: RasterHeight = RasterHeight::Size16;

/// The four edges along `axis` of a box around the origin.
fn box_edges(half: Vec3, axis: usize) -> [[Vec3; 2]; 4] {
    [(1.0, 1.0), (1.0, -1.0), (-1.0, 1.0), (-1.0, -1.0)].map(|(second, third)| {
        [-1.0, 1.0].map(|first| {
            let mut signs = [first, second, third];
            signs.rotate_right(axis);
            half * Vec3::from_array(signs)
        })
    })
}

/// The least of 1, 2 and 5 times a power of ten that is no less than `least`.
fn round_step(least: f64) -> f64 {
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= least).unwrap_or(10.0) * power
}

/// To a hundredth of a millimeter, or three figures for what is smaller than one.
fn number(value: f64) -> String {
    let places = (2.0 - value.abs().log10().floor()).clamp(2.0, 5.0) as usize;
    let text = format!("{value:.places$}");
    match text.trim_end_matches('0').trim_end_matches('.') {
        "-0" => "0".to_owned(),
        trimmed => trimmed.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short_and_exact_enough() {
        let cases =
            [(40.0, "40"), (12.345_6, "12.35"), (0.012_34, "0.0123"), (-1e-9, "0"), (100.0, "100")];
        for (value, expected) in cases {
            assert_eq!(number(value), expected);
        }
    }

    #[test]
    fn ruler_steps_are_round() {
        assert_eq!([0.7, 1.0, 1.1, 3.0, 51.0].map(round_step), [1.0, 1.0, 2.0, 5.0, 100.0]);
    }
}
