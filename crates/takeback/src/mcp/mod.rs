//! The MCP server: the way of a call from the client to its tool.

mod admission;
mod progress;
mod resources;
mod stdio;

use std::sync::Arc;
use std::time::{Duration, Instant};

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, Implementation, JsonObject, ListToolsResult,
    PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::model::{ListResourcesResult, ReadResourceRequestParams, ReadResourceResponse};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::Value;
use takeback_policy::Outcome;
use takeback_sandbox::Report;
use takeback_session::Registry;

use self::progress::Progress;
pub(crate) use self::stdio::serve_stdio;
use crate::app::App;
use crate::tools::{Call, Reply, Tool};

pub(crate) const MAX_MESSAGE_BYTES: usize = 16 << 20;

const INSTRUCTIONS: &str = "Stateful IPython in a sandbox, with files in /app. The whole process is \
    snapshotted before each cell, so a crash, hang or memory blow-up costs only that cell. Try things \
    freely: undo takes a cell back, and fork_session runs alternatives side by side.";

/// One caller's view of the server.
#[derive(Clone)]
pub(crate) struct Server {
    pub app: Arc<App>,
    /// Who the caller is to the policy.
    pub grant: String,
    pub sessions: Arc<Registry>,
    pub observer: Option<Observer>,
}

/// Hears how each call of a known tool ended, and how long it took.
pub(crate) type Observer = Arc<dyn Fn(&str, &'static str, Duration) + Send + Sync>;

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().enable_resources().build())
            .with_server_info(Implementation::new("takeback", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let policy = self.app.guard.as_ref().and_then(|guard| guard.gate.policy());
        let is_shown =
            |tool: &&Tool| policy.as_ref().is_none_or(|policy| !policy.hides(tool.name()));
        let shown = self.app.toolbox.tools().filter(is_shown);
        Ok(ListToolsResult::with_all_items(shown.map(|tool| tool.definition.clone()).collect()))
    }

    async fn list_resources(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListResourcesResult, ErrorData> {
        Ok(resources::list(&self.app.toolbox.documents))
    }

    async fn read_resource(
        &self,
        request: ReadResourceRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<ReadResourceResponse, ErrorData> {
        Ok(resources::read(&self.app.toolbox.documents, &request.uri)?.into())
    }

    async fn call_tool(
        &self,
        mut request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let mut arguments = request.arguments.take().unwrap_or_default();
        // Models often send null for an argument that they mean to leave out.
        arguments.retain(|_, value| !value.is_null());
        let progress = Progress::new(&context);
        let (began, mut ending) = (Instant::now(), "denied");
        let answer = async {
            // The policy counts by session, so one that another replica made must be known first.
            if let Some(handle) = arguments.get("session").and_then(Value::as_str) {
                let _ = self.sessions.find(handle, progress.reporter()).await;
            }
            let ticket = match self.admit(&request, &arguments, &context).await {
                Ok(ticket) => ticket,
                Err(answer) => return Ok(answer),
            };
            let tool = match self.app.toolbox.find(&request.name) {
                Ok(tool) => tool,
                Err(message) => {
                    ticket.finish(Outcome::NotRun);
                    return Err(ErrorData::invalid_params(message, None));
                }
            };
            ending = "cancelled";
            let reply = self.run(tool, arguments, progress.reporter()).await;
            let Reply(result) = reply.unwrap_or_else(|error| tool.reply_to_error(&error));
            let failed = result.is_error == Some(true);
            ending = if failed { "error" } else { "ok" };
            ticket.finish(if failed { Outcome::Error } else { Outcome::Ok });
            Ok(result.into())
        };
        let answer = tokio::select! {
            biased;
            // Dropping the call is what stops the cell.
            () = context.ct.cancelled() => Ok(Reply::error("Cancelled.").0.into()),
            answer = answer => answer,
            never = progress.send_each_second() => match never {},
        };
        if let (Some(observer), Ok(tool)) = (&self.observer, self.app.toolbox.find(&request.name)) {
            observer(tool.name(), ending, began.elapsed());
        }
        answer
    }
}

impl Server {
    async fn run(
        &self,
        tool: &Tool,
        mut arguments: JsonObject,
        report: Report,
    ) -> anyhow::Result<Reply> {
        let handle = match arguments.shift_remove("session") {
            Some(Value::String(handle)) => handle,
            None => String::new(),
            Some(other) => {
                anyhow::bail!("Wrong argument `session`: expected a string, not {other:.200}.")
            }
        };
        tool.check_session(&handle)?;
        let session = self.sessions.find(&handle, report.clone()).await?;
        let call = Call {
            app: self.app.clone(),
            sessions: self.sessions.clone(),
            session: session.clone(),
            report,
        };
        let work = tool.prepare(call, arguments)?;
        let _turn = if tool.takes_turns() { Some(session.turn().await) } else { None };
        work.await
    }
}
