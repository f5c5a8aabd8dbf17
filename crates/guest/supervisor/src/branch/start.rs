//! Starts Python, and takes the snapshot that every reset goes back to.

use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use takeback_snapshot::protocol::Wake;

use super::{Branch, State, new_collector};
use crate::frozen::Frozen;
use crate::kernel::{Greeting, Kernel, Ready};
use crate::sandbox::Host;
use takeback_wire::{Refusal, Started};

pub(super) const CLEAN_START: &str = "the clean start";

impl Branch {
    pub(crate) async fn trunk(host: Rc<Host>) -> Result<(Self, Started), Refusal> {
        if !host.settings.snapshots {
            let _ = host.snapshots_off.set("takeback was started with --no-snapshots".to_owned());
        }
        let mut branch = Self::new(host.clone(), clean_start(&host, None));
        let Ready { python, failed_preloads } = branch.start_afresh().await?;
        let snapshots_off = host.snapshots_off.get().cloned();
        Ok((branch, Started { python_version: python, snapshots_off, failed_preloads }))
    }

    pub(super) async fn start_afresh(&mut self) -> Result<Ready, Refusal> {
        let host = self.host.clone();
        let (mut kernel, ready) =
            Kernel::spawn(&host, self.output.clone()).await.map_err(Refusal::other)?;
        let mut frozen = None;
        if host.snapshots_off.get().is_none() {
            match first_snapshot(&host, &mut kernel).await {
                Ok(first) => frozen = Some(first),
                Err(reason) => drop(host.snapshots_off.set(reason)),
            }
            // What the rehearsals showed.
            self.output.finish();
        }
        let state = clean_start(&host, frozen);
        host.clean_start.replace(Some(state.clone().pinned()));
        (self.kernel, self.present) = (Some(kernel), state.pinned());
        Ok(ready)
    }
}

fn clean_start(host: &Host, frozen: Option<Rc<Frozen>>) -> State {
    State {
        id: host.new_state_id(),
        label: CLEAN_START.to_owned(),
        cells: 0,
        frozen,
        seed: None,
        files: None,
    }
}

/// Also proves that a snapshot can be woken on this machine.
async fn first_snapshot(host: &Host, kernel: &mut Kernel) -> Result<Rc<Frozen>, String> {
    // The first rehearsal fills Python's caches. The second shows which pages every cell writes,
    // and wipes out the traces of both, so it runs whatever came of the first.
    let _trial = rehearse(host, kernel).await;
    let frozen = rehearse(host, kernel).await?;
    let greeting = Greeting::new(Wake::Copy, None);
    let woken = Kernel::wake(host, &frozen, greeting, new_collector(host)).await;
    woken.map_err(|error| format!("a trial snapshot would not wake: {error}"))?;
    Ok(frozen)
}

async fn rehearse(host: &Host, kernel: &mut Kernel) -> Result<Rc<Frozen>, String> {
    let (frozen, descriptor) = host.freezer.prepare().map_err(|error| error.to_string())?;
    let timeout = Some(Duration::from_secs(60));
    kernel.run(&json!({"do": "rehearse"}), Some(descriptor), timeout, None).await;
    frozen.ready().await?;
    Ok(frozen)
}
