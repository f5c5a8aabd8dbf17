//! Asks a person through the client while the call waits, as revisions up to 2025-11-25 do.

use rmcp::model::ServerRequest;
use rmcp::service::{PeerRequestOptions, RequestHandle};
use rmcp::{Peer, RoleServer};
use serde_json::json;
use takeback_policy::Approval;

use crate::policy::asking::{self, Reply};

pub(super) async fn ask(peer: &Peer<RoleServer>, approval: &Approval) -> Option<Reply> {
    let request = json!({"method": "elicitation/create", "params": asking::question(approval)});
    let request: ServerRequest = serde_json::from_value(request).ok()?;
    let sent = peer.send_cancellable_request(request, PeerRequestOptions::no_options());
    let mut open = OpenQuestion(Some(sent.await.ok()?));
    let result = (&mut open.0.as_mut()?.rx).await;
    open.0 = None;
    Some(Reply::from_result(&approval.id, &json!(result.ok()?.ok()?)))
}

/// Withdraws the question if the call is cancelled first.
struct OpenQuestion(Option<RequestHandle<RoleServer>>);

impl Drop for OpenQuestion {
    fn drop(&mut self) {
        if let Some((handle, runtime)) =
            self.0.take().zip(tokio::runtime::Handle::try_current().ok())
        {
            runtime.spawn(handle.cancel(None));
        }
    }
}
