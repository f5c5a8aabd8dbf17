//! Reads each of the four formats. The size is checked before any memory is taken for it.

use std::io::Cursor;

use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::options::DecoderOptions;

use crate::scale::Scaler;
use crate::{Error, MAX_SIDE, Picture, Size, damaged};

/// Of a picture that must be held whole. This bounds memory.
const MAX_PIXELS: usize = 60_000_000;
/// Of one that is read row by row. This bounds time.
const MAX_STREAMED_PIXELS: usize = 250_000_000;
const MAX_ORIGINAL_SIDE: usize = 1 << 16;

impl Picture {
    pub fn from_png(bytes: &[u8]) -> Result<Self, Error> {
        let mut decoder = png::Decoder::new(Cursor::new(bytes));
        decoder.set_transformations(png::Transformations::normalize_to_color8());
        decoder.set_ignore_text_chunk(true);
        decoder.set_ignore_iccp_chunk(true);
        let info = decoder.read_header_info().map_err(damaged)?;
        let is_interlaced = info.interlaced;
        let limit = if is_interlaced { MAX_PIXELS } else { MAX_STREAMED_PIXELS };
        let original = checked(info.width as usize, info.height as usize, limit)?;
        let mut reader = decoder.read_info().map_err(damaged)?;
        if is_interlaced {
            let mut pixels = vec![0; reader.output_buffer_size().unwrap_or_default()];
            reader.next_frame(&mut pixels).map_err(damaged)?;
            return Self::from_pixels(original, &pixels);
        }
        let size = original.within(MAX_SIDE);
        let mut scaler = Scaler::new(original, size);
        for _ in 0..original.height {
            let row = reader.next_row().map_err(damaged)?.map(|row| row.data());
            scaler.push(row.filter(|row| row.len() >= original.width).ok_or_else(incomplete)?);
        }
        Ok(Self { original, size, rgb: scaler.finish(), exif: Vec::new(), is_flawed: false })
    }

    /// Many a viewer shows a JPEG that is cut short or breaks a rule, so this does too.
    pub fn from_jpeg(bytes: &[u8]) -> Result<Self, Error> {
        Self::read_jpeg(bytes, true).or_else(|_| Self::read_jpeg(bytes, false))
    }

    fn read_jpeg(bytes: &[u8], is_strict: bool) -> Result<Self, Error> {
        let options = DecoderOptions::default()
            .set_strict_mode(is_strict)
            .set_max_width(MAX_ORIGINAL_SIDE)
            .set_max_height(MAX_ORIGINAL_SIDE);
        let mut decoder = JpegDecoder::new_with_options(ZCursor::new(bytes), options);
        decoder.decode_headers().map_err(damaged)?;
        let (width, height) = decoder.dimensions().unwrap_or_default();
        let original = checked(width, height, MAX_PIXELS)?;
        let picture = Self::from_pixels(original, &decoder.decode().map_err(damaged)?)?;
        let exif = decoder.exif().cloned().unwrap_or_default();
        Ok(Self { exif, is_flawed: !is_strict, ..picture })
    }

    pub fn from_gif(bytes: &[u8]) -> Result<Self, Error> {
        let mut options = gif::DecodeOptions::new();
        options.set_color_output(gif::ColorOutput::RGBA);
        options.check_frame_consistency(true);
        let mut decoder = options.read_info(bytes).map_err(damaged)?;
        // Its pixels are held twice.
        let original = checked(decoder.width().into(), decoder.height().into(), MAX_PIXELS / 2)?;
        let frame = decoder.next_frame_info().map_err(damaged)?.ok_or_else(incomplete)?;
        let [left, top, width] = [frame.left, frame.top, frame.width].map(usize::from);
        let mut frame = vec![0; decoder.buffer_size()];
        decoder.read_into_buffer(&mut frame).map_err(damaged)?;
        // A frame may cover only a part of the picture.
        let mut pixels = vec![0; 4 * original.width * original.height];
        let rows = pixels.chunks_exact_mut(4 * original.width).skip(top);
        for (row, part) in rows.zip(frame.chunks_exact(4 * width.max(1))) {
            row[4 * left..][..part.len()].copy_from_slice(part);
        }
        Self::from_pixels(original, &pixels)
    }

    pub fn from_webp(bytes: &[u8]) -> Result<Self, Error> {
        let mut decoder = image_webp::WebPDecoder::new(Cursor::new(bytes)).map_err(damaged)?;
        decoder.set_memory_limit(4 * MAX_PIXELS);
        let (width, height) = decoder.dimensions();
        let original = checked(width as usize, height as usize, MAX_PIXELS)?;
        let mut pixels = vec![0; decoder.output_buffer_size().unwrap_or_default()];
        decoder.read_image(&mut pixels).map_err(damaged)?;
        Self::from_pixels(original, &pixels)
    }

    fn from_pixels(original: Size, pixels: &[u8]) -> Result<Self, Error> {
        let area = original.width * original.height;
        if pixels.is_empty() || !pixels.len().is_multiple_of(area) {
            return Err(incomplete());
        }
        let size = original.within(MAX_SIDE);
        let mut scaler = Scaler::new(original, size);
        pixels.chunks_exact(pixels.len() / original.height).for_each(|row| scaler.push(row));
        Ok(Self { original, size, rgb: scaler.finish(), exif: Vec::new(), is_flawed: false })
    }
}

fn checked(width: usize, height: usize, max_pixels: usize) -> Result<Size, Error> {
    let size = Size { width, height };
    match width.saturating_mul(height) {
        0 => Err(incomplete()),
        area if area > max_pixels || size.longer_side() > MAX_ORIGINAL_SIDE => {
            Err(Error::TooLarge(size))
        }
        _ => Ok(size),
    }
}

fn incomplete() -> Error {
    damaged("pixels are missing")
}
