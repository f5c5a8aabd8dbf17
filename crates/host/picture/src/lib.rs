//! Decodes untrusted pictures within limits, and makes them smaller.
//!
//! The `image` crate would do this too, but it brings `unsafe` code and holds every picture whole.

mod decode;
mod scale;

use std::fmt;

use self::scale::Scaler;

/// The most pixels a side that model APIs take in a conversation with many pictures.
pub const MAX_SIDE: usize = 2000;

/// A picture's first frame, on white, and scaled down to [`MAX_SIDE`].
pub struct Picture {
    pub original: Size,
    /// Whether a strict decoder would refuse its file.
    pub is_flawed: bool,
    size: Size,
    rgb: Vec<u8>,
    /// A photo's says which way is up.
    exif: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub width: usize,
    pub height: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is damaged ({0:.200})")]
    Damaged(String),
    #[error("at {0} pixels it is too large to scale down")]
    TooLarge(Size),
    #[error("the reply has no room for it")]
    NoRoom,
}

impl Picture {
    /// As a PNG, which keeps thin lines and text sharp, or failing that as the largest JPEG that fits.
    pub fn encode_within(&self, max_bytes: usize) -> Result<(Vec<u8>, Size), Error> {
        if self.exif.is_empty()
            && let Some(png) = self.to_png().ok().filter(|png| png.len() <= max_bytes)
        {
            return Ok((png, self.size));
        }
        let exif = if self.exif.len() < max_bytes / 4 { &self.exif[..] } else { &[] };
        let mut size = self.size;
        loop {
            let jpeg = self.to_jpeg(size, exif).map_err(damaged)?;
            if jpeg.len() <= max_bytes {
                return Ok((jpeg, size));
            }
            let factor = 0.95 * (max_bytes as f64 / jpeg.len() as f64).sqrt();
            match (size.longer_side() as f64 * factor) as usize {
                0 => return Err(Error::NoRoom),
                side => size = self.size.within(side),
            }
        }
    }

    fn to_png(&self) -> Result<Vec<u8>, png::EncodingError> {
        let mut bytes = Vec::new();
        let mut encoder =
            png::Encoder::new(&mut bytes, self.size.width as u32, self.size.height as u32);
        encoder.set_color(png::ColorType::Rgb);
        encoder.set_compression(png::Compression::Fast);
        let mut writer = encoder.write_header()?;
        writer.write_image_data(&self.rgb)?;
        writer.finish()?;
        Ok(bytes)
    }

    fn to_jpeg(&self, size: Size, exif: &[u8]) -> Result<Vec<u8>, jpeg_encoder::EncodingError> {
        let mut scaler = Scaler::new(self.size, size);
        self.rgb.chunks_exact(3 * self.size.width).for_each(|row| scaler.push(row));
        let mut bytes = Vec::new();
        let mut encoder = jpeg_encoder::Encoder::new(&mut bytes, 85);
        if !exif.is_empty() {
            encoder.add_exif_metadata(exif)?;
        }
        let (width, height) = (size.width as u16, size.height as u16);
        encoder.encode(&scaler.finish(), width, height, jpeg_encoder::ColorType::Rgb)?;
        Ok(bytes)
    }
}

impl Size {
    pub fn longer_side(self) -> usize {
        self.width.max(self.height)
    }

    /// Keeps the proportions, and never grows.
    fn within(self, side: usize) -> Self {
        let longer = self.longer_side().max(side);
        let scale = |length: usize| ((length * side + longer / 2) / longer).max(1);
        Self { width: scale(self.width), height: scale(self.height) }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}×{}", self.width, self.height)
    }
}

fn damaged(error: impl fmt::Display) -> Error {
    Error::Damaged(error.to_string().trim().to_owned())
}
