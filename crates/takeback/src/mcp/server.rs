//! Answers MCP's requests. A tool call goes to the dispatcher.

use std::sync::{Arc, Mutex};

use futures::FutureExt;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CancelTaskParams, GetTaskParams, GetTaskResult,
    Implementation, InputRequiredResult, JsonObject, ListResourcesResult, ListToolsResult,
    PaginatedRequestParams, ReadResourceRequestParams, ReadResourceResponse, ReadResourceResult,
    Resource, ResourceContents, ServerCapabilities, ServerConfig, UpdateTaskParams,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::json;
use takeback_sandbox::Report;
use takeback_shared::lock;
use tokio_util::sync::CancellationToken;

use super::caller::{Caller, TimeLimits};
use super::elicitation;
use super::progress::Progress;
use super::tasks::{self, Tasks};
use crate::dispatcher::{Ask, Client, Dispatcher, NotRun, Refused};
use crate::policy::asking::{self, Channel};
use crate::tools::Reply;

pub(crate) const MAX_MESSAGE_BYTES: usize = 16 << 20;

const MARKDOWN: &str = "text/markdown";
const INSTRUCTIONS: &str = "Stateful IPython in a sandbox, with files in /app. The whole process is \
    snapshotted before each cell, so a crash, hang or memory blow-up costs only that cell. Try things \
    freely: undo takes a cell back, and fork_session runs alternatives side by side.";

#[derive(Clone)]
pub(crate) struct Server(pub Arc<Dispatcher>, Arc<Tasks>, TimeLimits);

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let offered = ServerCapabilities::builder().enable_tools().enable_resources();
        ServerConfig::new(offered.enable_tasks().build())
            .with_server_info(Implementation::new("takeback", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        context: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let caller = self.caller(&context, None);
        let shown = self.0.shown_tools().map(|tool| caller.show(tool.definition.clone()));
        Ok(ListToolsResult::with_all_items(shown.collect()))
    }

    async fn list_resources(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListResourcesResult, ErrorData> {
        let documents = self.0.app.toolbox.documents.iter();
        let listed =
            documents.map(|each| Resource::new(each.uri, each.name).with_mime_type(MARKDOWN));
        Ok(ListResourcesResult::with_all_items(listed.collect()))
    }

    async fn read_resource(
        &self,
        request: ReadResourceRequestParams,
        _: RequestContext<RoleServer>,
    ) -> Result<ReadResourceResponse, ErrorData> {
        let uri = request.uri.as_str();
        let Some(document) = self.0.app.toolbox.documents.iter().find(|each| each.uri == uri)
        else {
            let why = format!("Unknown resource '{uri:.200}'. resources/list has those on offer.");
            return Err(ErrorData::resource_not_found(why, None));
        };
        let contents = ResourceContents::text(document.markdown, uri).with_mime_type(MARKDOWN);
        Ok(ReadResourceResult::new(vec![contents]).into())
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let (progress, cancelled) = (Progress::new(&context), context.ct.clone());
        let is_slow = CancellationToken::new();
        let task = tasks::are_declared(&context).then(|| is_slow.clone());
        let caller = self.caller(&context, request.arguments.as_ref());
        let report = progress.reporter();
        let call =
            self.clone().answer(request, context.into(), caller.clone(), report, task).boxed();
        tokio::select! {
            biased;
            // Dropping the call is what stops the cell.
            () = cancelled.cancelled() => {
                caller.has_cancelled();
                Ok(Reply::error("Cancelled.").0.into())
            }
            answer = self.1.answer(call, is_slow, progress.lines()) => answer,
            never = progress.send_each_second() => match never {},
        }
    }

    async fn get_task(
        &self,
        request: GetTaskParams,
        _: RequestContext<RoleServer>,
    ) -> Result<GetTaskResult, ErrorData> {
        self.1.get(&request.task_id).map(GetTaskResult::new)
    }

    /// No task asks for input, and answers to what was not asked are ignored.
    async fn update_task(
        &self,
        request: UpdateTaskParams,
        _: RequestContext<RoleServer>,
    ) -> Result<(), ErrorData> {
        self.1.get(&request.task_id).map(drop)
    }

    async fn cancel_task(
        &self,
        request: CancelTaskParams,
        _: RequestContext<RoleServer>,
    ) -> Result<(), ErrorData> {
        self.1.cancel(&request.task_id)
    }
}

impl Server {
    pub(crate) fn new(dispatcher: Arc<Dispatcher>) -> Self {
        Self(dispatcher, Arc::default(), TimeLimits::default())
    }

    fn caller(&self, context: &RequestContext<RoleServer>, given: Option<&JsonObject>) -> Caller {
        Caller::new(self.0.clone(), self.2.clone(), context.client_info(), given)
    }

    /// It owns all that it uses, since a task outlives its request.
    async fn answer(
        self,
        request: CallToolRequestParams,
        context: Arc<RequestContext<RoleServer>>,
        caller: Caller,
        report: Report,
        task: Option<CancellationToken>,
    ) -> tasks::Answer {
        let state = request.request_state.as_deref();
        let retry = asking::Reply::from_retry(state, &json!(request.input_responses));
        let answer = retry.answer().cloned();
        let asked = Arc::new(Mutex::new(retry));
        let client = Client {
            report,
            task,
            answer,
            ask: Some(asker(context.clone(), asked.clone())),
            wait: caller.default_wait(),
            max_page: caller.max_page(),
        };
        let arguments = request.arguments.unwrap_or_default();
        match self.0.call_tool(&request.name, arguments, client).await {
            Ok(reply) => Ok(caller.deliver(reply).await.into()),
            Err(NotRun::UnknownTool(unknown)) => {
                Err(ErrorData::invalid_params(unknown.to_string(), None))
            }
            Err(NotRun::Refused(Refused { approval: Some(approval), .. }))
                if channel(&context) == Some(Channel::InputRequired)
                    && !lock(&asked).is_fruitless() =>
            {
                serde_json::from_value::<InputRequiredResult>(asking::input_required(&approval))
                    .map(Into::into)
                    .map_err(|error| ErrorData::internal_error(error.to_string(), None))
            }
            Err(NotRun::Refused(Refused { mut denial, approval })) => {
                if approval.is_some() {
                    denial = lock(&asked).explain(denial);
                }
                Ok(caller.deliver(Reply::error(denial.to_string())).await.into())
            }
        }
    }
}

/// Leaves what came back in `asked`.
fn asker(context: Arc<RequestContext<RoleServer>>, asked: Arc<Mutex<asking::Reply>>) -> Ask {
    Arc::new(move |approval| {
        let (context, asked) = (context.clone(), asked.clone());
        let ask = async move {
            channel(&context).filter(|channel| *channel == Channel::Elicitation)?;
            let reply = elicitation::ask(&context.peer, &approval).await?;
            let answer = reply.answer().cloned();
            *lock(&asked) = reply;
            answer
        };
        ask.boxed()
    })
}

fn channel(context: &RequestContext<RoleServer>) -> Option<Channel> {
    let version = context.protocol_version().map(|version| version.to_string());
    Channel::of(&version.unwrap_or_default(), &json!(context.client_capabilities()))
}
