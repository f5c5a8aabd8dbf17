//! Puts each call before the policy, and asks a person through the client where it must.

use rmcp::RoleServer;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, InputRequiredResult, JsonObject, ServerRequest,
};
use rmcp::service::{PeerRequestOptions, RequestContext, RequestHandle};
use serde_json::{Value, json};
use takeback_policy::{Approval, Ticket, Verdict};

use super::Server;
use crate::policy::asking::{self, Channel};
use crate::policy::{Attempt, spell_out};
use crate::tools::Reply;

impl Server {
    /// The error is the whole answer to a call that may not run now.
    pub(super) async fn admit(
        &self,
        request: &CallToolRequestParams,
        arguments: &JsonObject,
        context: &RequestContext<RoleServer>,
    ) -> Result<Ticket, CallToolResponse> {
        let Some(guard) = &self.app.guard else { return Ok(Ticket::default()) };
        let attempt = self.attempt(&request.name, arguments.clone());
        let state = request.request_state.as_deref();
        let mut reply = asking::Reply::from_retry(state, &json!(request.input_responses));
        let denial = loop {
            let approval = match guard.admit(&attempt, reply.answer()).await {
                Verdict::Allow(ticket) => return Ok(ticket),
                Verdict::Deny(denial) => break denial,
                Verdict::Ask(approval) => approval,
            };
            let version = context.protocol_version().map(|version| version.to_string());
            let capabilities = json!(context.client_capabilities());
            reply = match Channel::of(&version.unwrap_or_default(), &capabilities) {
                Some(Channel::Elicitation) => elicit(&approval, context).await,
                Some(Channel::InputRequired) if reply != asking::Reply::Unanswered => {
                    match serde_json::from_value(asking::input_required(&approval)) {
                        Ok(result) => return Err(InputRequiredResult::into(result)),
                        Err(_) => asking::Reply::Unanswered,
                    }
                }
                _ => asking::Reply::Unanswered,
            };
            if reply == asking::Reply::Unanswered {
                break guard.needs_approval(&approval);
            }
        };
        Err(Reply::error(denial.to_string()).0.into())
    }

    /// A call as the policy sees it, with the session whose counters it uses.
    pub(crate) fn attempt(&self, tool: &str, mut arguments: JsonObject) -> Attempt {
        spell_out(&self.app.toolbox, tool, &mut arguments);
        let handle = arguments.get("session").and_then(Value::as_str).unwrap_or_default();
        let (session, root_session) =
            match self.sessions.session(handle, std::sync::Arc::new(|_| ())) {
                Ok(session) => (session.handle(), session.root_handle().to_owned()),
                // The call will fail. Made-up handles must not each get fresh counters.
                Err(_) => (handle.to_owned(), String::new()),
            };
        Attempt {
            grant: self.grant.clone(),
            session,
            root_session,
            tool: tool.to_owned(),
            arguments,
        }
    }
}

async fn elicit(approval: &Approval, context: &RequestContext<RoleServer>) -> asking::Reply {
    let ask = async {
        let request = json!({"method": "elicitation/create", "params": asking::question(approval)});
        let request: ServerRequest = serde_json::from_value(request).ok()?;
        let sent = context.peer.send_cancellable_request(request, PeerRequestOptions::no_options());
        let mut open = OpenQuestion(Some(sent.await.ok()?));
        let result = (&mut open.0.as_mut()?.rx).await;
        open.0 = None;
        Some(json!(result.ok()?.ok()?))
    };
    asking::Reply::from_result(&approval.id, &ask.await.unwrap_or_default())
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
