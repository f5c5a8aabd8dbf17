//! Fills facets and inks lines, at four samples to a pixel.
//!
//! The picture is painted in bands that fit the processor's cache, shared out among threads.

use std::ops::Range;
use std::sync::Mutex;
use std::thread;

use glam::{Vec2, Vec3};

use crate::projection::{Cap, Facet, Line, Projection};
use crate::view::Color;
use crate::{HEIGHT, RenderError, Stop, WIDTH};

/// Paints the model over `pixels`, which are rows of red, green and blue.
pub(crate) fn paint(
    projection: &Projection,
    pixels: &mut [[u8; 3]],
    stop: Stop,
) -> Result<(), RenderError> {
    let facet_bands: Vec<_> =
        projection.facets.iter().map(|facet| bands_of(&facet.points)).collect();
    let line_bands: Vec<_> = projection.lines.iter().map(|line| bands_of(&line.ends)).collect();
    let queue = Mutex::new(pixels.chunks_mut(WIDTH * BAND_HEIGHT).enumerate());
    let next = || queue.lock().ok()?.next();
    let work = || {
        let mut band = Band::new(projection, BAND_HEIGHT);
        while let Some((number, pixels)) = next() {
            band.move_to(number * BAND_HEIGHT);
            band.fill(crossing(&facet_bands, number), stop)?;
            for (count, line) in crossing(&line_bands, number).enumerate() {
                poll(count, stop)?;
                band.ink(&projection.lines[line]);
            }
            band.resolve(pixels);
        }
        Ok(())
    };
    let threads = thread::available_parallelism().map_or(1, |count| count.get().min(4));
    thread::scope(|scope| {
        let spawn = |_| thread::Builder::new().spawn_scoped(scope, work).ok();
        let helpers: Vec<_> = (1..threads).filter_map(spawn).collect();
        helpers.into_iter().fold(work(), |result, helper| {
            result.and(helper.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    })
}

/// Asks whether to stop, often enough to be prompt and seldom enough to be free.
pub(crate) fn poll(count: usize, stop: Stop) -> Result<(), RenderError> {
    if count.is_multiple_of(256) && stop() { Err(RenderError::Stopped) } else { Ok(()) }
}

/// The samples of some rows of the picture.
pub(crate) struct Band<'a> {
    projection: &'a Projection,
    /// In samples.
    rows: Range<usize>,
    depths: Vec<f32>,
    /// The index of the nearest facet.
    facets: Vec<u32>,
    /// Red, green and blue, then 1 where there is any.
    colors: Vec<[u8; 4]>,
    inks: Vec<u8>,
    /// For each row, the columns that hold anything. The rest need no clearing and no resolving.
    used: Vec<Range<usize>>,
}

impl<'a> Band<'a> {
    pub(crate) fn new(projection: &'a Projection, height: usize) -> Self {
        let count = height * SAMPLES * COLUMNS;
        Self {
            projection,
            rows: 0..height * SAMPLES,
            depths: vec![f32::MIN; count],
            facets: vec![0; count],
            colors: vec![[0; 4]; count],
            inks: vec![0; count],
            used: vec![0..0; height],
        }
    }

    /// Fills these facets, then the cut faces.
    pub(crate) fn fill(
        &mut self,
        facets: impl Iterator<Item = usize>,
        stop: Stop,
    ) -> Result<(), RenderError> {
        for (count, index) in facets.enumerate() {
            poll(count, stop)?;
            self.fill_facet(index);
        }
        for cap in &self.projection.caps {
            self.fill_cap(cap, stop)?;
        }
        Ok(())
    }

    /// Whether a point on a line can be seen. Nothing outside the band can.
    pub(crate) fn shows(&self, point: Vec3) -> bool {
        let [column, row] = [point.x, point.y].map(|value| (value * SCALE) as usize);
        column < COLUMNS
            && self.rows.contains(&row)
            && self.shows_at(self.start_of(row) + column, point)
    }

    /// A line lies on its own faces, whose depth half a line's width away can be anything. So the
    /// point is compared with the plane of the facet at the sample, which holds it exactly.
    fn shows_at(&self, sample: usize, point: Vec3) -> bool {
        point.z >= self.depths[sample] - LINE_TOLERANCE || {
            let facet = &self.projection.facets[self.facets[sample] as usize];
            (point - facet.points[0]).dot(facet.normal) > -LINE_TOLERANCE
        }
    }

    fn move_to(&mut self, top: usize) {
        for (row, used) in self.used.iter_mut().enumerate() {
            for start in (0..SAMPLES).map(|line| (row * SAMPLES + line) * COLUMNS) {
                let samples = start + used.start..start + used.end;
                self.depths[samples.clone()].fill(f32::MIN);
                self.colors[samples.clone()].fill([0; 4]);
                self.inks[samples].fill(0);
            }
            *used = 0..0;
        }
        self.rows = top * SAMPLES..top * SAMPLES + self.rows.len();
    }

    fn fill_facet(&mut self, index: usize) {
        let facet = &self.projection.facets[index];
        let mut points = facet.points.map(Vec3::truncate);
        points.sort_unstable_by(|first, second| first.y.total_cmp(&second.y));
        let [top, middle, bottom] = points;
        let rows = samples_between(top.y, bottom.y, &self.rows);
        if rows.is_empty() {
            return;
        }
        let depth = Ramp::over(facet, facet.points.map(|point| point.z));
        let shade = Ramp::over(facet, facet.shades);
        let color = self.projection.colors[facet.part as usize].0.map(u32::from);
        for row in rows {
            let y = center(row);
            let long = x_at(top, bottom, y);
            let short = if y < middle.y { x_at(top, middle, y) } else { x_at(middle, bottom, y) };
            let columns = samples_between(long.min(short), long.max(short), &(0..COLUMNS));
            let first = Vec2::new(center(columns.start), y);
            let (first_depth, first_shade) = (depth.at(first), shade.at(first) * 256.0);
            let (depth_step, shade_step) = (depth.slope.x / SCALE, shade.slope.x * 256.0 / SCALE);
            let samples = self.claim(row, columns);
            let depths = self.depths[samples.clone()].iter_mut();
            let targets = self.facets[samples.clone()].iter_mut().zip(&mut self.colors[samples]);
            for (step, (nearest, (facet, target))) in depths.zip(targets).enumerate() {
                let step = step as i32 as f32;
                let depth = first_depth + depth_step * step;
                if depth > *nearest + DEPTH_TOLERANCE {
                    let shade = ((first_shade + shade_step * step) as i32).clamp(0, 256) as u32;
                    let [red, green, blue] = color.map(|channel| ((channel * shade) >> 8) as u8);
                    (*nearest, *facet, *target) = (depth, index as u32, [red, green, blue, 1]);
                }
            }
        }
    }

    /// Fills the cap's loops by their winding number, so they need no triangles.
    fn fill_cap(&mut self, cap: &Cap, stop: Stop) -> Result<(), RenderError> {
        let mut crossings = Vec::new();
        for row in self.rows.clone() {
            poll(0, stop)?;
            let y = center(row);
            let crossed = cap.loops.iter().filter(|[from, to]| (from.y <= y) != (to.y <= y));
            crossings.clear();
            crossings.extend(crossed.map(|[from, to]| {
                (x_at(from.truncate(), to.truncate(), y), if from.y < to.y { 1 } else { -1 })
            }));
            crossings.sort_unstable_by(|first, second| first.0.total_cmp(&second.0));
            let mut winding = 0;
            for pair in crossings.windows(2) {
                winding += pair[0].1;
                if winding != 0 {
                    let columns = samples_between(pair[0].0, pair[1].0, &(0..COLUMNS));
                    self.hatch(cap, row, columns);
                }
            }
        }
        Ok(())
    }

    fn hatch(&mut self, cap: &Cap, row: usize, columns: Range<usize>) {
        let facet = &self.projection.facets[cap.facet];
        let (origin, normal) = (facet.points[0], facet.normal);
        let depth = Ramp {
            origin: origin.truncate(),
            value: origin.z,
            slope: -normal.truncate() / normal.z,
        };
        let color = self.projection.colors[facet.part as usize];
        // Neighbors are hatched in opposite directions, as on a drawing.
        let phase = if facet.part.is_multiple_of(2) { row } else { HEIGHT * SAMPLES - row };
        for (column, sample) in columns.clone().zip(self.claim(row, columns)) {
            let depth = depth.at(Vec2::new(center(column), center(row)));
            if !cap.faces_viewer && depth <= self.depths[sample] {
                continue;
            }
            let taken = self.colors[sample][3] == 1 && {
                let [first, second, third] =
                    self.projection.facets[self.facets[sample] as usize].points;
                first == second && second == third
            };
            let Color([red, green, blue]) = match (taken, (column + phase) % HATCH_PITCH < 3) {
                (true, _) => OVERLAP,
                (false, true) => color.scaled(0.55),
                (false, false) => color,
            };
            self.depths[sample] = depth;
            self.facets[sample] = cap.facet as u32;
            self.colors[sample] = [red, green, blue, 1];
        }
    }

    fn ink(&mut self, line: &Line) {
        let [from, to] = line.ends;
        let (half_width, strength) = if line.faint { (0.5, 110.0) } else { (0.65, 255.0) };
        let reach = half_width + 0.5 / SCALE;
        let span = (to - from).truncate();
        let inverse_square = span.length_squared().max(1e-12).recip();
        let (low, high) = (from.min(to).truncate() - reach, from.max(to).truncate() + reach);
        for row in samples_between(low.y, high.y, &self.rows) {
            let y = center(row);
            let (mut left, mut right) = (low.x, high.x);
            if span.y.abs() > 1e-3 {
                let middle = from.x + (y - from.y) * span.x / span.y;
                let slack = reach * span.length() / span.y.abs();
                (left, right) = (left.max(middle - slack), right.min(middle + slack));
            }
            let columns = samples_between(left, right, &(0..COLUMNS));
            for (column, sample) in columns.clone().zip(self.claim(row, columns)) {
                let here = Vec2::new(center(column), y);
                let share = ((here - from.truncate()).dot(span) * inverse_square).clamp(0.0, 1.0);
                let nearest = from.lerp(to, share);
                let cover = ((reach - nearest.truncate().distance(here)) * SCALE).min(1.0);
                let ink = (cover * strength) as u8;
                if ink > self.inks[sample] && self.shows_at(sample, nearest) {
                    self.inks[sample] = ink;
                }
            }
        }
    }

    fn resolve(&self, pixels: &mut [[u8; 3]]) {
        for (row, (pixels, used)) in pixels.chunks_mut(WIDTH).zip(&self.used).enumerate() {
            let columns = used.start / SAMPLES..used.end.div_ceil(SAMPLES);
            for (column, pixel) in columns.clone().zip(&mut pixels[columns]) {
                let first = (row * COLUMNS + column) * SAMPLES;
                let (mut sum, mut ink) = (0u64, 0);
                for sample in [first, first + 1, first + COLUMNS, first + COLUMNS + 1] {
                    sum += spread(self.colors[sample]);
                    ink += u32::from(self.inks[sample]);
                }
                sum += spread([pixel[0], pixel[1], pixel[2], 0]) * (4 - (sum >> 48));
                for (channel, target) in pixel.iter_mut().enumerate() {
                    let paint = u32::from((sum >> (16 * channel)) as u16);
                    let inked = paint * (1020 - ink) + u32::from(INK.0[channel]) * 4 * ink;
                    *target = (inked / 4080) as u8;
                }
            }
        }
    }

    /// Notes that these columns of a row are in use, and returns their indices.
    fn claim(&mut self, row: usize, columns: Range<usize>) -> Range<usize> {
        let start = self.start_of(row);
        let used = &mut self.used[(row - self.rows.start) / SAMPLES];
        if used.start == used.end {
            *used = columns.clone();
        } else if !columns.is_empty() {
            *used = used.start.min(columns.start)..used.end.max(columns.end);
        }
        start + columns.start..start + columns.end
    }

    fn start_of(&self, row: usize) -> usize {
        (row - self.rows.start) * COLUMNS
    }
}

/// Samples along each side of a pixel.
const SAMPLES: usize = 2;
const SCALE: f32 = SAMPLES as f32;
const COLUMNS: usize = WIDTH * SAMPLES;
/// In pixels; it divides the picture's height.
const BAND_HEIGHT: usize = 12;
const HATCH_PITCH: usize = 18;
/// In pixels. Of two faces in one plane the first drawn wins, instead of a speckle of both.
const DEPTH_TOLERANCE: f32 = 0.01;
const LINE_TOLERANCE: f32 = 0.3;
const INK: Color = Color([20, 24, 32]);
const OVERLAP: Color = Color([230, 20, 20]);

/// A quantity that varies evenly across the picture.
struct Ramp {
    origin: Vec2,
    value: f32,
    slope: Vec2,
}

impl Ramp {
    fn over(facet: &Facet, values: [f32; 3]) -> Self {
        let [origin, second, third] = facet.points.map(Vec3::truncate);
        let (first_side, second_side) = (second - origin, third - origin);
        let slope = (first_side.perp() * (values[2] - values[0])
            - second_side.perp() * (values[1] - values[0]))
            / first_side.perp_dot(second_side);
        Self { origin, value: values[0], slope: if slope.is_finite() { slope } else { Vec2::ZERO } }
    }

    fn at(&self, point: Vec2) -> f32 {
        self.value + self.slope.dot(point - self.origin)
    }
}

/// The first and last band that these points, and a line's width around them, can touch.
fn bands_of(points: &[Vec3]) -> [u8; 2] {
    let (top, bottom) = points
        .iter()
        .fold((f32::MAX, f32::MIN), |(top, bottom), point| (top.min(point.y), bottom.max(point.y)));
    [top - 1.0, bottom + 1.0].map(|y| (y / BAND_HEIGHT as f32) as u8)
}

fn crossing(bands: &[[u8; 2]], band: usize) -> impl Iterator<Item = usize> {
    let holds = move |[first, last]: [u8; 2]| (first..=last).contains(&(band as u8));
    bands.iter().enumerate().filter_map(move |(index, &range)| holds(range).then_some(index))
}

/// The samples within `limits` whose centers lie from `low` up to, but not at, `high`.
fn samples_between(low: f32, high: f32, limits: &Range<usize>) -> Range<usize> {
    let first_from = |value: f32| {
        let position = value * SCALE - 0.5;
        let floor = position as u32;
        (floor as usize + usize::from((floor as f32) < position)).clamp(limits.start, limits.end)
    };
    let start = first_from(low);
    start..first_from(high).max(start)
}

fn center(sample: usize) -> f32 {
    (sample as i32 as f32 + 0.5) / SCALE
}

fn x_at(from: Vec2, to: Vec2, y: f32) -> f32 {
    from.x + (y - from.y) * (to.x - from.x) / (to.y - from.y)
}

/// Gives each channel sixteen bits, so that one addition sums all four.
fn spread(color: [u8; 4]) -> u64 {
    let packed = u64::from(u32::from_le_bytes(color));
    let halves = (packed | packed << 16) & 0x0000_ffff_0000_ffff;
    (halves | halves << 8) & 0x00ff_00ff_00ff_00ff
}
