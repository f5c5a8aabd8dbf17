//! What can be wrong with a policy file.

/// The most bytes in a policy file.
pub const MAX_SIZE: usize = 1 << 20;
/// The most levels of lists and maps in a policy file.
pub(super) const MAX_DEPTH: usize = 32;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    pub line: usize,
    pub message: String,
}
