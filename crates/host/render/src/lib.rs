//! Draws triangle meshes as dimensioned, orthographic pictures, with no display and no GL.
//!
//! [`Scene::read`] does the work that every view shares: it joins triangles at their corners and
//! finds edges and normals. [`render_png`] and [`render_svg`] then draw one [`View`] of it.
//!
//! Meshes are untrusted. Reading is bounded by size, and drawing asks its caller whether to stop.

mod annotation;
mod camera;
mod canvas;
mod mesh;
mod projection;
mod raster;
mod scene;
mod section;
mod svg;
mod view;

pub use scene::{MAX_PARTS, MAX_TRIANGLES, ReadError, Scene};
pub use view::{Axis, Clip, Color, Direction, Style, View};

use annotation::Annotations;
use camera::Camera;
use canvas::Canvas;
use projection::Projection;

/// The width of every picture, in pixels.
pub const WIDTH: usize = 800;
/// The height of every picture, in pixels.
pub const HEIGHT: usize = 600;

/// Polled while drawing; `true` abandons the picture.
pub type Stop<'a> = &'a (dyn Fn() -> bool + Sync);

#[derive(Debug, thiserror::Error)]
pub enum RenderError {
    #[error(
        "The cut at {axis} = {at} leaves nothing to draw: the model spans {axis} = {min} to {max}."
    )]
    CutMisses { axis: Axis, at: f64, min: f64, max: f64 },
    #[error("Drawing was stopped before it finished.")]
    Stopped,
    #[error("The picture could not be encoded: {0}")]
    Encode(#[from] png::EncodingError),
}

/// Draws a shaded picture. `styles` names and colors the scene's parts, in order.
pub fn render_png(
    scene: &Scene,
    view: &View,
    styles: &[Style],
    stop: Stop,
) -> Result<Vec<u8>, RenderError> {
    let camera = Camera::new(scene, view);
    let projection = Projection::new(scene, view, &camera, styles)?;
    let annotations = Annotations::new(scene, view, &camera, styles);
    let mut canvas = Canvas::new();
    canvas.draw(&annotations.behind);
    raster::paint(&projection, &mut canvas.pixels, stop)?;
    canvas.draw(&annotations.in_front);
    Ok(canvas.encode()?)
}

/// Draws a line drawing, with hidden edges dashed.
pub fn render_svg(
    scene: &Scene,
    view: &View,
    styles: &[Style],
    stop: Stop,
) -> Result<String, RenderError> {
    let camera = Camera::new(scene, view);
    let projection = Projection::new(scene, view, &camera, styles)?;
    svg::draw(&projection, &Annotations::new(scene, view, &camera, styles), stop)
}
