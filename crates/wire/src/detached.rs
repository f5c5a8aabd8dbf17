//! Cells that run on after the reply to their call.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Image, JobId};

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct CellStatus {
    /// None until the cell has begun.
    pub number: Option<u32>,
    pub elapsed: Duration,
    /// Until its timeout, if it has one.
    pub left: Option<Duration>,
    pub has_ended: bool,
}

/// What a running cell has printed and shown since it was last read.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Part {
    pub text: String,
    pub images: Vec<Image>,
    pub cut: Option<crate::Cut>,
    pub status: CellStatus,
}

/// All that a host needs to take up a cell that another host started.
#[derive(Debug, Serialize, Deserialize)]
pub struct LastCell {
    pub job: JobId,
    pub status: CellStatus,
    /// What its host said of it, if it was detached and nobody has collected it.
    pub origin: Option<Value>,
}
