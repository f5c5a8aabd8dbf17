//! The meshes that the CAD kernel sends to be drawn.

use takeback_render::{Axis, Clip, Scene, View, render_png, render_svg};

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let corners = [[-1f32, -1., -1.], [1., -1., -1.], [-1., 1., -1.], [-1., -1., 1.]];
    let point = |corner: usize| corners[corner].map(f32::to_le_bytes).concat();
    let mut mesh = b"TBM1".to_vec();
    mesh.extend([-1f64, -1., -1., 1., 1., 1.].map(f64::to_le_bytes).concat());
    // One part, of two faces with two triangles each, and one line.
    mesh.extend([1u32, 2, 2, 2].map(u32::to_le_bytes).concat());
    for triangle in [[0, 2, 1], [0, 1, 3], [0, 3, 2], [1, 2, 3]] {
        mesh.extend([vec![0; 12], triangle.map(point).concat(), vec![0; 2]].concat());
    }
    mesh.extend([1u32.to_le_bytes().to_vec(), point(0), point(3)].concat());
    vec![mesh]
}

pub(crate) fn read(bytes: &[u8]) -> bool {
    Scene::read(bytes).is_ok()
}

/// A target of its own, because a picture takes thousands of times as long as the reading.
pub(crate) fn draw(bytes: &[u8]) -> bool {
    let Ok(scene) = Scene::read(bytes) else { return false };
    let choice = bytes.iter().fold(0u8, |sum, byte| sum.wrapping_add(*byte));
    let clip = (choice & 1 == 0).then_some(Clip { axis: Axis::X, at: None, keep_positive: false });
    let view = View { azimuth: f32::from(choice >> 3) * 15.0, clip, ..View::default() };
    if choice & 2 == 0 {
        render_svg(&scene, &view, &[], &|| false).is_ok()
    } else {
        render_png(&scene, &view, &[], &|| false).is_ok()
    }
}
