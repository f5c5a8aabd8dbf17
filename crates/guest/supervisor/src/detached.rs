//! The requests about a cell that runs on after the reply to its call.
//!
//! What has been read and collected is kept here and not on a host, so that one host can start a
//! cell and another can see it through.

use std::time::Duration;

use serde_json::Value;
use takeback_wire::{JobId, LastCell, Part, Refusal, clock};

use crate::sandbox::Sandbox;

/// A `Start` that was sent first may still be on its way, on another channel.
const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(60);
/// Nearly always enough for a cell to get its number.
const BEGINNING_TIMEOUT: Duration = Duration::from_secs(1);
/// Of the output that replies have given, how much the tree of states keeps too.
const MAX_KEPT_BYTES: usize = 64 << 10;

/// False if the job is still behind another host's cell, in which case it never runs.
pub(crate) async fn detach(sandbox: &Sandbox, id: JobId, origin: Value) -> Result<bool, Refusal> {
    let job = clock::timeout(ARRIVAL_TIMEOUT, sandbox.jobs.arrival(id)).await;
    let job = job.map_err(|_| Refusal::UnknownJob)?;
    let _ = clock::timeout(BEGINNING_TIMEOUT, job.beginning()).await;
    if !job.has_begun() && !job.log.is_complete() {
        let ahead = sandbox.last_cell(job.branch).filter(|other| other.id != id);
        if ahead.is_some_and(|other| !other.log.is_complete() && !other.cancelled.is_cancelled()) {
            sandbox.cancel(&job);
            return Ok(false);
        }
        sandbox.set_last_cell(&job);
    }
    job.origin.replace(Some(origin));
    Ok(true)
}

pub(crate) fn read(sandbox: &Sandbox, id: JobId) -> Result<Part, Refusal> {
    let job = sandbox.jobs.find(|job| job.id == id).ok_or(Refusal::UnknownJob)?;
    // What comes after the cell's end belongs to the next one.
    let output = job.output.borrow().upgrade().filter(|_| !job.log.is_complete());
    let (text, images, cut) = output.map(|output| output.take_part()).unwrap_or_default();
    let mut kept = job.read_so_far.borrow_mut();
    if !text.is_empty() && kept.len() < MAX_KEPT_BYTES {
        kept.extend([text.as_str(), "\n"]);
        if kept.len() >= MAX_KEPT_BYTES {
            kept.push_str("[… Later output may be left out, up to the last reply. …]\n");
        }
    }
    Ok(Part { text, images, cut, status: job.status() })
}

pub(crate) fn last_cell(sandbox: &Sandbox, branch: u32) -> Option<LastCell> {
    let job = sandbox.last_cell(branch)?;
    let is_settled = job.is_collected.get() || job.cancelled.is_cancelled();
    let origin = job.origin.borrow().clone().filter(|_| !is_settled);
    Some(LastCell { job: job.id, status: job.status(), origin })
}

/// Whether this is the first time.
pub(crate) fn collect(sandbox: &Sandbox, id: JobId) -> Result<bool, Refusal> {
    let job = sandbox.jobs.find(|job| job.id == id).ok_or(Refusal::UnknownJob)?;
    Ok(!job.is_collected.replace(true))
}
