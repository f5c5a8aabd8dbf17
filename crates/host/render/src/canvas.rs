//! The pixels of a picture: flat lines, text and PNG encoding.

use glam::Vec2;
use noto_sans_mono_bitmap::{FontWeight, RasterHeight, get_raster};

use crate::annotation::Mark;
use crate::view::Color;
use crate::{HEIGHT, WIDTH};

pub(crate) struct Canvas {
    pub pixels: Vec<[u8; 3]>,
}

impl Canvas {
    pub(crate) fn new() -> Self {
        Self { pixels: vec![[255; 3]; WIDTH * HEIGHT] }
    }

    pub(crate) fn draw(&mut self, marks: &[Mark]) {
        for mark in marks {
            match mark {
                Mark::Line { ends, width, color } => self.line(*ends, *width, *color),
                Mark::Text { top_left, text, size, color } => {
                    self.text(*top_left, text, *size, *color);
                }
            }
        }
    }

    pub(crate) fn encode(&self) -> Result<Vec<u8>, png::EncodingError> {
        let mut bytes = Vec::new();
        let mut encoder = png::Encoder::new(&mut bytes, WIDTH as u32, HEIGHT as u32);
        encoder.set_color(png::ColorType::Rgb);
        encoder.set_compression(png::Compression::Fast);
        encoder.set_filter(png::Filter::Sub);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(self.pixels.as_flattened())?;
        writer.finish()?;
        Ok(bytes)
    }

    fn line(&mut self, [from, to]: [Vec2; 2], width: f32, color: Color) {
        let (span, reach) = (to - from, width / 2.0 + 0.5);
        let major = usize::from(span.y.abs() > span.x.abs());
        let limits = Vec2::new(WIDTH as f32, HEIGHT as f32);
        let low = (from.min(to) - reach).max(Vec2::ZERO);
        let high = (from.max(to) + reach).min(limits);
        let slope = if span[major] == 0.0 { 0.0 } else { span[1 - major] / span[major] };
        for along in low[major] as usize..=high[major] as usize {
            let middle = from[1 - major] + (along as f32 + 0.5 - from[major]) * slope;
            for across in (middle - reach * 1.5) as usize..=(middle + reach * 1.5) as usize {
                let (x, y) = if major == 0 { (along, across) } else { (across, along) };
                let offset = Vec2::new(x as f32, y as f32) + 0.5 - from;
                let share = (offset.dot(span) / span.length_squared().max(1e-6)).clamp(0.0, 1.0);
                self.blend(x, y, color, (reach - offset.distance(span * share)).clamp(0.0, 1.0));
            }
        }
    }

    fn text(&mut self, top_left: Vec2, text: &str, size: RasterHeight, color: Color) {
        let glyph = |letter| get_raster(letter, FontWeight::Regular, size);
        let glyphs = text.chars().filter_map(|letter| glyph(letter).or_else(|| glyph('?')));
        for (index, glyph) in glyphs.enumerate() {
            let left = top_left.x as usize + index * glyph.width();
            for (y, row) in glyph.rows().enumerate() {
                for (x, &cover) in row.iter().enumerate() {
                    // The font's strokes are thin, and clients scale pictures down.
                    let cover = (f32::from(cover) / 190.0).min(1.0);
                    self.blend(left + x, top_left.y as usize + y, color, cover);
                }
            }
        }
    }

    fn blend(&mut self, x: usize, y: usize, color: Color, cover: f32) {
        if x < WIDTH && y < HEIGHT && cover > 0.0 {
            for (old, new) in self.pixels[y * WIDTH + x].iter_mut().zip(color.0) {
                *old = (f32::from(*old) + (f32::from(new) - f32::from(*old)) * cover + 0.5) as u8;
            }
        }
    }
}
