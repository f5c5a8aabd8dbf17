//! The CAD toolset, with no knowledge of MCP or of the host's files.
//!
//! A [`Model`] is the geometry in one session. Its methods call the package in `python/`, which the
//! host sends to each sandbox. Geometry is worked on there, and only meshes come back to be drawn.

mod cells;
mod files;
mod health;
pub mod hints;
mod library;
mod measure;
mod model;
mod render;
mod scene_cache;
pub mod setup;
mod states;

pub use cells::{MAX_SOURCE_BYTES, Program};
pub use library::Library;
pub use measure::Comparison;
pub use model::{Answer, Model};
pub use render::{Drawing, Format};
pub use scene_cache::SceneCache;
pub use states::Geometry;
pub use takeback_render::{Axis, Clip, Direction, View};
