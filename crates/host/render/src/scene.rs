//! Reads meshes from bytes that nobody has vouched for.

use glam::{DVec3, Vec3};

use crate::mesh::Mesh;

/// The most parts in one scene.
pub const MAX_PARTS: usize = 4096;
/// The most triangles and line segments in one scene, taken together.
pub const MAX_TRIANGLES: usize = 4_000_000;

/// Parts that are ready to be drawn from any side.
#[derive(Debug)]
pub struct Scene {
    pub(crate) parts: Vec<Mesh>,
    /// Meshes are relative to the middle of these bounds, so `f32` is precise wherever they lie.
    pub(crate) min: DVec3,
    pub(crate) max: DVec3,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ReadError {
    #[error("The mesh is not in a format that this version reads.")]
    Format,
    #[error("The mesh ends early.")]
    Truncated,
    #[error("The mesh has bytes after its last part.")]
    Trailing,
    #[error("The mesh has more than {MAX_PARTS} parts. Draw fewer objects.")]
    TooManyParts,
    #[error("The mesh has more than {MAX_TRIANGLES} triangles. Draw fewer objects.")]
    TooManyTriangles,
    #[error("The mesh has a coordinate that is not finite, or lies far outside its bounds.")]
    Coordinate,
}

impl Scene {
    /// Reads this layout, in which every number is little-endian:
    ///
    /// ```text
    /// "TBM1"
    /// 6 × f64    the exact bounds: least x, y, z, then greatest
    /// u32        parts, each:
    ///   u32        faces, each a u32: how many of the triangles are that face's
    ///   50 bytes   a triangle, as in binary STL
    ///   u32        line segments, each 6 × f32
    /// ```
    ///
    /// Triangles and segments are relative to the middle of the bounds.
    pub fn read(bytes: &[u8]) -> Result<Self, ReadError> {
        let mut reader = Reader { rest: bytes.strip_prefix(b"TBM1").ok_or(ReadError::Format)? };
        let (min, max) = (reader.corner()?, reader.corner()?);
        if min.cmpgt(max).any() {
            return Err(ReadError::Coordinate);
        }
        let extent = ((max - min).max_element() as f32).max(SMALLEST_EXTENT);
        let part_count = reader.count()?;
        if part_count > MAX_PARTS {
            return Err(ReadError::TooManyParts);
        }
        let mut budget = MAX_TRIANGLES;
        let parts = (0..part_count)
            .map(|_| reader.part(extent, &mut budget))
            .collect::<Result<Vec<_>, _>>()?;
        if !reader.rest.is_empty() {
            return Err(ReadError::Trailing);
        }
        Ok(Self { parts, min, max })
    }

    /// The overall size along x, y and z.
    pub fn size(&self) -> [f64; 3] {
        (self.max - self.min).to_array()
    }

    /// The memory that the scene holds, for a cache to count.
    pub fn bytes(&self) -> usize {
        self.parts.iter().map(Mesh::bytes).sum()
    }

    pub(crate) fn middle(&self) -> DVec3 {
        (self.min + self.max) / 2.0
    }
}

pub(crate) const SMALLEST_EXTENT: f32 = 1e-6;
const LARGEST_COORDINATE: f64 = 1e12;
const TRIANGLE_BYTES: usize = 50;

struct Reader<'a> {
    rest: &'a [u8],
}

impl<'a> Reader<'a> {
    fn part(&mut self, extent: f32, budget: &mut usize) -> Result<Mesh, ReadError> {
        let mut spend = |count: usize| {
            *budget = budget.checked_sub(count).ok_or(ReadError::TooManyTriangles)?;
            Ok(count)
        };
        let face_count = self.count()?;
        let mut faces = Vec::new();
        for (face, size) in self.records::<4>(face_count)?.iter().enumerate() {
            let size = spend(u32::from_le_bytes(*size) as usize)?;
            if (faces.len() + size) * TRIANGLE_BYTES > self.rest.len() {
                return Err(ReadError::Truncated);
            }
            faces.resize(faces.len() + size, face as u32);
        }
        let mut corners = Vec::with_capacity(faces.len());
        for record in self.records::<TRIANGLE_BYTES>(faces.len())? {
            corners.push(points(&record[12..48], extent)?);
        }
        let segment_count = spend(self.count()?)?;
        let segments = self.records::<24>(segment_count)?.iter();
        let segments = segments.map(|record| points(record, extent)).collect::<Result<_, _>>()?;
        Ok(Mesh::new(&corners, &faces, segments))
    }

    fn corner(&mut self) -> Result<DVec3, ReadError> {
        let numbers = self.records::<8>(3)?;
        let corner = DVec3::from_array([0, 1, 2].map(|axis| f64::from_le_bytes(numbers[axis])));
        let sane = corner.abs().cmple(DVec3::splat(LARGEST_COORDINATE)).all();
        sane.then_some(corner).ok_or(ReadError::Coordinate)
    }

    fn count(&mut self) -> Result<usize, ReadError> {
        Ok(u32::from_le_bytes(self.records::<4>(1)?[0]) as usize)
    }

    fn records<const SIZE: usize>(&mut self, count: usize) -> Result<&'a [[u8; SIZE]], ReadError> {
        let length = count.checked_mul(SIZE).ok_or(ReadError::Truncated)?;
        let (taken, rest) = self.rest.split_at_checked(length).ok_or(ReadError::Truncated)?;
        self.rest = rest;
        Ok(taken.as_chunks().0)
    }
}

fn points<const COUNT: usize>(bytes: &[u8], extent: f32) -> Result<[Vec3; COUNT], ReadError> {
    let numbers = bytes.as_chunks::<4>().0;
    let mut points = [Vec3::ZERO; COUNT];
    for (index, number) in numbers.iter().enumerate() {
        let value = f32::from_le_bytes(*number);
        if value.is_nan() || value.abs() > extent * 4.0 {
            return Err(ReadError::Coordinate);
        }
        // Rounding to f32 hides a CAD kernel's noise everywhere but at zero, where it would keep
        // the corners of neighboring faces apart.
        points[index / 3][index % 3] = if value.abs() < extent * 1e-7 { 0.0 } else { value };
    }
    Ok(points)
}
