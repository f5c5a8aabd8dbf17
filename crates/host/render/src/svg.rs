//! The hidden-line drawing.

use std::collections::BTreeMap;

use foldhash::{HashMap, HashMapExt};
use glam::{IVec2, Vec3};

use crate::annotation::{Annotations, Mark, text_size};
use crate::projection::{Line, Projection};
use crate::raster::{Band, poll};
use crate::{HEIGHT, RenderError, Stop, WIDTH};

pub(crate) fn draw(
    projection: &Projection,
    annotations: &Annotations,
    stop: Stop,
) -> Result<String, RenderError> {
    let mut surface = Band::new(projection, HEIGHT);
    surface.fill(0..projection.facets.len(), stop)?;
    let mut layers: BTreeMap<(Stroke, u32), Vec<Segment>> = BTreeMap::new();
    for (count, line) in projection.lines.iter().enumerate() {
        poll(count, stop)?;
        for (stroke, segment) in runs(line, &surface) {
            layers.entry((stroke, line.part)).or_default().push(segment);
        }
    }

    let mut svg = format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{WIDTH}\" height=\"{HEIGHT}\" \
         viewBox=\"0 0 {WIDTH} {HEIGHT}\" fill=\"none\" stroke-linecap=\"round\" \
         stroke-linejoin=\"round\" font-family=\"monospace\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n"
    );
    svg.extend(annotations.behind.iter().map(element));
    for ((stroke, part), segments) in &layers {
        let color = projection.colors[*part as usize];
        let (class, color, rest) = match stroke {
            Stroke::Hidden => ("hidden", color.scaled(0.7), r#"0.8" stroke-dasharray="5 4"#),
            Stroke::Tangent => ("tangent", color.scaled(0.6), "0.7"),
            Stroke::Visible => ("visible", color.scaled(0.3), "1.5"),
        };
        let path = path(segments);
        svg += &format!(
            "<path class=\"{class}\" stroke=\"{color}\" stroke-width=\"{rest}\" d=\"{path}\"/>\n"
        );
    }
    for cap in projection.caps.iter().filter(|cap| cap.faces_viewer) {
        let part = projection.facets[cap.facet].part;
        let color = projection.colors[part as usize].scaled(0.5);
        let angle = if part.is_multiple_of(2) { 45 } else { -45 };
        let path = path(&cap.loops.iter().map(|ends| ends.map(snap)).collect::<Vec<_>>());
        svg += &format!(
            "<pattern id=\"hatch{part}\" width=\"7\" height=\"7\" patternUnits=\"userSpaceOnUse\" \
             patternTransform=\"rotate({angle})\"><path d=\"M3 0V7\" stroke=\"{color}\"/></pattern>\n\
             <path class=\"cut\" fill=\"url(#hatch{part})\" fill-rule=\"evenodd\" d=\"{path}\"/>\n"
        );
    }
    svg.extend(annotations.in_front.iter().map(element));
    Ok(svg + "</svg>\n")
}

/// In the order in which they are drawn.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stroke {
    Hidden,
    Tangent,
    Visible,
}

/// In hundredths of a pixel, so that ends which meet are equal.
type Segment = [IVec2; 2];

fn snap(point: Vec3) -> IVec2 {
    (point.truncate() * 100.0).round().as_ivec2()
}

/// Splits a line where it passes behind the surface.
fn runs(line: &Line, surface: &Band) -> Vec<(Stroke, Segment)> {
    let [from, to] = line.ends;
    let steps = ((to - from).truncate().length() as usize).clamp(1, WIDTH + HEIGHT);
    let at = |step: f32| from.lerp(to, step / steps as f32);
    let shown: Vec<bool> = (0..steps).map(|step| surface.shows(at(step as f32 + 0.5))).collect();
    let mut start = 0;
    let runs = shown.chunk_by(|first, second| first == second).filter_map(|run| {
        let segment = [start, start + run.len()].map(|step| snap(at(step as f32)));
        start += run.len();
        let stroke = match (run[0], line.faint) {
            (true, true) => Stroke::Tangent,
            (true, false) => Stroke::Visible,
            (false, false) => Stroke::Hidden,
            (false, true) => return None,
        };
        Some((stroke, segment))
    });
    runs.collect()
}

/// Joins segments end to end, since a dash pattern starts afresh on each piece of a path.
fn path(segments: &[Segment]) -> String {
    let mut neighbors: HashMap<IVec2, Vec<IVec2>> = HashMap::new();
    // Edges that lie behind one another would fill each other's gaps, so each is kept once.
    let mut unused = foldhash::HashSet::default();
    let key = |a: IVec2, b: IVec2| if a.to_array() < b.to_array() { (a, b) } else { (b, a) };
    for &[from, to] in segments {
        if from != to && unused.insert(key(from, to)) {
            neighbors.entry(from).or_default().push(to);
            neighbors.entry(to).or_default().push(from);
        }
    }
    let mut walk = |mut here: IVec2| {
        let mut points = vec![here];
        while let Some(next) = neighbors.get_mut(&here).and_then(Vec::pop) {
            if unused.remove(&key(here, next)) {
                points.push(next);
                here = next;
            }
        }
        points
    };
    let mut path = String::new();
    for &[start, _] in segments {
        loop {
            let (forwards, backwards) = (walk(start), walk(start));
            if forwards.len() == 1 {
                break;
            }
            for (index, point) in backwards.iter().rev().chain(&forwards[1..]).enumerate() {
                let (command, point) =
                    (if index == 0 { 'M' } else { ' ' }, point.as_vec2() / 100.0);
                path += &format!("{command}{} {}", point.x, point.y);
            }
        }
    }
    path
}

fn element(mark: &Mark) -> String {
    match mark {
        Mark::Line { ends: [from, to], width, color } => format!(
            "<path stroke=\"{color}\" stroke-width=\"{width}\" d=\"M{:.1} {:.1} {:.1} {:.1}\"/>\n",
            from.x, from.y, to.x, to.y
        ),
        Mark::Text { top_left, text, size, color } => {
            let extent = text_size(text, *size);
            let text = text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            format!(
                "<text x=\"{}\" y=\"{}\" font-size=\"{}\" fill=\"{color}\">{text}</text>\n",
                top_left.x,
                top_left.y + extent.y * 0.75,
                extent.y * 0.75,
            )
        }
    }
}
