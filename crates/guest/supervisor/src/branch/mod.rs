//! One session: its live kernel, and the states that it can go back to.

mod background;
mod execute;
mod files;
mod live;
pub(crate) mod look;
mod restore;
mod start;
mod states;

pub(crate) use live::Branch;
pub(crate) use states::{Kept, Named, States};
