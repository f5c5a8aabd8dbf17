use std::collections::HashMap;

use takeback_render::{
    Axis, Clip, Color, Direction, HEIGHT, MAX_TRIANGLES, ReadError, RenderError, Scene, Style,
    View, WIDTH, render_png, render_svg,
};

type Point = [f32; 3];
type Face = Vec<[Point; 3]>;

const GRAY: [u8; 3] = [200, 200, 200];
const WHITE: [u8; 3] = [255, 255, 255];
/// Where the middle of the model is drawn.
const MIDDLE: (usize, usize) = (384, 312);

fn cuboid(low: Point, high: Point) -> Vec<Face> {
    let mut faces = Vec::new();
    for (axis, upper) in (0..3).flat_map(|axis| [(axis, false), (axis, true)]) {
        let mut corners =
            [(false, false), (true, false), (true, true), (false, true)].map(|(u, v)| {
                let mut sides = [upper, u, v];
                sides.rotate_right(axis);
                [0, 1, 2].map(|axis| if sides[axis] { high[axis] } else { low[axis] })
            });
        if !upper {
            corners.reverse();
        }
        let [a, b, c, d] = corners;
        faces.push(vec![[a, b, c], [a, c, d]]);
    }
    faces
}

/// The wall of a cylinder about z, as one face with no ends.
fn tube() -> Vec<Face> {
    let at = |step: i32, z: f32| {
        let (sine, cosine) = ((step % 60) as f32 * 6.0).to_radians().sin_cos();
        [5.0 * cosine, 5.0 * sine, z]
    };
    let strip = |step| {
        [
            [at(step, -5.0), at(step + 1, -5.0), at(step + 1, 5.0)],
            [at(step, -5.0), at(step + 1, 5.0), at(step, 5.0)],
        ]
    };
    vec![(0..60).flat_map(strip).collect()]
}

/// Parts that lie within a cube of side 10.
fn encode(parts: &[Vec<Face>]) -> Vec<u8> {
    let mut bytes = b"TBM1".to_vec();
    bytes.extend([-5.0f64, -5.0, -5.0, 5.0, 5.0, 5.0].iter().flat_map(|value| value.to_le_bytes()));
    bytes.extend((parts.len() as u32).to_le_bytes());
    for faces in parts {
        bytes.extend((faces.len() as u32).to_le_bytes());
        bytes.extend(faces.iter().flat_map(|face| (face.len() as u32).to_le_bytes()));
        for triangle in faces.iter().flatten() {
            bytes.extend([0; 12]);
            bytes.extend(triangle.as_flattened().iter().flat_map(|value| value.to_le_bytes()));
            bytes.extend([0; 2]);
        }
        bytes.extend(0u32.to_le_bytes());
    }
    bytes
}

fn cube() -> Vec<Face> {
    cuboid([-5.0; 3], [5.0; 3])
}

fn styles(name: &str) -> Vec<Style> {
    vec![Style { name: name.to_owned(), color: Color(GRAY) }; 2]
}

fn front(clip: Option<Clip>) -> View {
    View { direction: Direction::Front, clip, ..View::default() }
}

const HALVED: Option<Clip> = Some(Clip { axis: Axis::Y, at: None, keep_positive: true });

struct Picture(Vec<u8>);

impl Picture {
    fn of(parts: &[Vec<Face>], view: View) -> Self {
        let scene = Scene::read(&encode(parts)).unwrap();
        let bytes = render_png(&scene, &view, &styles("part"), &|| false).unwrap();
        let mut reader = png::Decoder::new(std::io::Cursor::new(bytes)).read_info().unwrap();
        let mut pixels = vec![0; WIDTH * HEIGHT * 3];
        let frame = reader.next_frame(&mut pixels).unwrap();
        assert_eq!((frame.width, frame.height), (800, 600));
        Self(pixels)
    }

    fn at(&self, right: isize, down: isize) -> [u8; 3] {
        let (x, y) = (MIDDLE.0.strict_add_signed(right), MIDDLE.1.strict_add_signed(down));
        self.0.as_chunks().0[y * WIDTH + x]
    }

    /// How many separate dark lines a row crosses, within this distance of the middle.
    fn lines_across(&self, down: isize, reach: isize) -> usize {
        let dark: Vec<bool> =
            (-reach..=reach).map(|right| self.at(right, down).iter().all(|&c| c < 110)).collect();
        dark.chunk_by(|a, b| a == b).filter(|run| run[0]).count()
    }

    fn count(&self, color: [u8; 3]) -> usize {
        self.0.as_chunks::<3>().0.iter().filter(|pixel| **pixel == color).count()
    }
}

#[test]
fn each_side_of_a_cube_has_its_own_flat_shade() {
    let picture = Picture::of(&[cube()], View::default());
    let sides = [(0, -100), (-90, 50), (90, 50)];
    let [top, left, right] = sides.map(|(x, y)| picture.at(x, y)[0]);
    assert!(top > left + 25 && left > right + 25, "{top} {left} {right}");
    for (x, y) in sides {
        assert_eq!(picture.at(x, y), picture.at(x + 20, y + 20));
    }
}

#[test]
fn near_edges_are_drawn_and_far_edges_and_diagonals_are_not() {
    let picture = Picture::of(&[cube()], View::default());
    assert_eq!(picture.lines_across(60, 198), 3);
    assert_eq!(picture.lines_across(-150, 150), 2);
}

#[test]
fn slanted_edges_are_smoothed() {
    let picture = Picture::of(&[cube()], View::default());
    let mut levels = HashMap::new();
    for (x, y) in (20..60).flat_map(|x| (-45..-5).map(move |y| (x, y))) {
        *levels.entry(picture.at(x, y)).or_insert(0) += 1;
    }
    assert!(levels.len() > 12, "{levels:?}");
}

#[test]
fn a_curved_face_shows_its_silhouette_and_no_facets() {
    let picture = Picture::of(&[tube()], front(None));
    let outline = |x: isize| (-2..=2).any(|step| picture.at(x + step, 7)[0] < 90);
    assert!(outline(-224) && outline(224));
    let steps = (-200..200).map(|x| picture.at(x, 7)[0].abs_diff(picture.at(x + 1, 7)[0]));
    assert!(steps.max() <= Some(2));
}

#[test]
fn a_cut_is_capped_and_a_cavity_is_left_open() {
    let mut hollow = cube();
    let inward = |face: Face| face.into_iter().map(|[a, b, c]| [c, b, a]).collect();
    hollow.extend(cuboid([-2.0; 3], [2.0; 3]).into_iter().map(inward));
    let picture = Picture::of(&[hollow], front(HALVED));
    // The hatching takes up about a fifth of the cut face.
    let area = (100.0 - 16.0) * 44.8 * 44.8;
    assert!((0.65..0.85).contains(&(picture.count(GRAY) as f32 / area)));
    assert!((-60..60).all(|x| picture.at(x, 9) == picture.at(0, 9)));
    assert!(![GRAY, WHITE].contains(&picture.at(0, 9)));
}

#[test]
fn an_open_surface_gets_no_cap() {
    let mut open = cube();
    open.pop();
    let picture = Picture::of(&[open], front(HALVED));
    assert!((-200..200).all(|x| picture.at(x, 9) == picture.at(0, 9)));
}

#[test]
fn parts_that_overlap_in_a_cut_are_red_there() {
    let red = [230, 20, 20];
    let left = cuboid([-5.0; 3], [1.0, 5.0, 5.0]);
    let overlapping = [left.clone(), cuboid([-1.0, -5.0, -5.0], [5.0; 3])];
    assert_eq!(Picture::of(&overlapping, front(HALVED)).at(0, 0), red);
    let touching = [left, cuboid([1.0, -5.0, -5.0], [5.0; 3])];
    assert_eq!(Picture::of(&touching, front(HALVED)).count(red), 0);
}

#[test]
fn each_direction_looks_from_its_own_side() {
    // A small cube in the corner where x, y and z are greatest.
    let corner = [cuboid([1.0; 3], [5.0; 3])];
    let turned = View { azimuth: 90.0, ..front(None) };
    let raised = View { elevation: 90.0, ..front(None) };
    let from = |direction| View { direction, ..View::default() };
    for (view, right, up) in [
        (from(Direction::Top), 1, 1),
        (from(Direction::Bottom), 1, -1),
        (from(Direction::Front), 1, 1),
        (from(Direction::Rear), -1, 1),
        (from(Direction::Right), 1, 1),
        (from(Direction::Left), -1, 1),
        (turned, 1, 1),
        (raised, 1, 1),
    ] {
        let picture = Picture::of(&corner, view);
        assert_ne!(picture.at(150 * right, -150 * up), WHITE, "{view:?}");
        assert_eq!(picture.at(-150 * right, 150 * up), WHITE, "{view:?}");
    }
}

#[test]
fn a_cut_that_removes_everything_gives_the_range() {
    let scene = Scene::read(&encode(&[cube()])).unwrap();
    let view = front(Some(Clip { axis: Axis::Z, at: Some(7.0), keep_positive: true }));
    assert_eq!(
        render_png(&scene, &view, &[], &|| false).unwrap_err().to_string(),
        "The cut at z = 7 leaves nothing to draw: the model spans z = -5 to 5."
    );
}

#[test]
fn the_drawing_dashes_hidden_edges_and_keeps_names_as_text() {
    let scene = Scene::read(&encode(&[cube()])).unwrap();
    let view = View { azimuth: 10.0, ..View::default() };
    let svg = render_svg(&scene, &view, &styles("<script>&"), &|| false).unwrap();
    let hidden = svg.lines().find(|line| line.contains("class=\"hidden\"")).unwrap();
    let path = hidden.rsplit('"').nth(1).unwrap();
    let segments: usize = path.split('M').skip(1).map(|run| run.split(' ').count() / 2 - 1).sum();
    assert_eq!(segments, 3);
    assert!(hidden.contains("stroke-dasharray"));
    assert!(svg.contains(">&lt;script&gt;&amp;</text>") && svg.contains("10 × 10 × 10 mm"));
}

#[test]
fn drawing_stops_when_asked() {
    let scene = Scene::read(&encode(&[cube()])).unwrap();
    let view = View::default();
    assert!(matches!(render_png(&scene, &view, &[], &|| true), Err(RenderError::Stopped)));
    assert!(matches!(render_svg(&scene, &view, &[], &|| true), Err(RenderError::Stopped)));
}

#[test]
fn a_bad_mesh_is_refused_with_its_reason() {
    let good = encode(&[cube()]);
    let with = |offset: usize, patch: &[u8]| {
        let mut bytes = good.clone();
        bytes[offset..offset + patch.len()].copy_from_slice(patch);
        Scene::read(&bytes).unwrap_err()
    };
    assert_eq!(with(3, b"9"), ReadError::Format);
    assert_eq!(with(4, &f64::NAN.to_le_bytes()), ReadError::Coordinate);
    assert_eq!(with(52, &u32::MAX.to_le_bytes()), ReadError::TooManyParts);
    assert_eq!(with(60, &(MAX_TRIANGLES as u32 + 1).to_le_bytes()), ReadError::TooManyTriangles);
    assert_eq!(with(60, &(MAX_TRIANGLES as u32).to_le_bytes()), ReadError::Truncated);
    assert_eq!(with(96, &f32::INFINITY.to_le_bytes()), ReadError::Coordinate);
    assert_eq!(Scene::read(&[&good[..], &[0]].concat()).unwrap_err(), ReadError::Trailing);
    assert!((0..good.len()).all(|length| Scene::read(&good[..length]).is_err()));
}

#[test]
fn mutated_meshes_are_refused_or_drawn_and_never_panic() {
    let mut random = fastrand::Rng::with_seed(4);
    let good = encode(&[cube(), tube()]);
    let mut drawn = 0;
    for round in 0..4000 {
        let mut bytes = good.clone();
        for _ in 0..random.usize(1..6) {
            let limit = if random.bool() { 200 } else { bytes.len() - 4 };
            let offset = random.usize(..limit) & !1;
            let patch = match random.u8(..4) {
                0 => random.u32(..),
                1 => random.u32(..8),
                _ => (random.f32() * 80.0 - 40.0).to_bits(),
            };
            bytes[offset..offset + 4].copy_from_slice(&patch.to_le_bytes());
        }
        let Ok(scene) = Scene::read(&bytes) else { continue };
        if round % 12 == 0 {
            let at = random.bool().then(|| random.f64() * 12.0 - 6.0);
            let clip = random.bool().then_some(Clip { axis: Axis::X, at, keep_positive: true });
            let [azimuth, elevation] = [(); 2].map(|()| f32::from(random.u8(..24)) * 15.0);
            let view = View { azimuth, elevation, ..front(clip) };
            let picture = render_png(&scene, &view, &[], &|| false);
            assert_eq!(picture.is_ok(), render_svg(&scene, &view, &[], &|| false).is_ok());
            drawn += usize::from(picture.is_ok());
        }
    }
    assert!(drawn > 20, "only {drawn} of the mutated meshes reached the renderer");
}
