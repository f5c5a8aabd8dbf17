//! Puts the guest's typed outcomes into words. Nothing else does.

pub(crate) mod failure;
pub(crate) mod files;
pub(crate) mod note;
pub(crate) mod refusal;
pub(crate) mod state;
