//! MCP's tasks extension (SEP-2663): a slow cell's call is answered with a handle to poll.
//!
//! rmcp's `TaskManager` has one lifetime for both the work and its result, so it would either
//! abort a long cell or keep every result for ever.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use futures::future::BoxFuture;
use rmcp::model::{
    CallToolResponse, CreateTaskResult, DetailedTask, Task, TaskPayload, TaskStatus,
};
use rmcp::service::RequestContext;
use rmcp::task_manager::current_timestamp;
use rmcp::{ErrorData, RoleServer};
use serde_json::json;
use takeback_shared::lock;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::policy::asking::is_stateless;

const MAX_TASKS: usize = 256;
const POLL_INTERVAL_MILLISECONDS: u64 = 1000;

/// One grant's tasks, oldest first.
#[derive(Default)]
pub(crate) struct Tasks(Mutex<VecDeque<Arc<Entry>>>);

pub(super) type Answer = Result<CallToolResponse, ErrorData>;

struct Entry {
    id: String,
    state: Mutex<DetailedTask>,
    cancelled: CancellationToken,
}

/// rmcp would also accept the capability from a revision whose results have no `resultType`.
pub(super) fn are_declared(context: &RequestContext<RoleServer>) -> bool {
    context.protocol_version().is_some_and(|version| is_stateless(version.as_str()))
        && context.client_capabilities().is_some_and(|declared| declared.supports_tasks())
}

impl Tasks {
    /// Gives the call's own answer, or a task for it once it `is_slow`.
    pub(super) async fn answer(
        &self,
        mut call: BoxFuture<'static, Answer>,
        is_slow: CancellationToken,
        mut progress: watch::Receiver<String>,
    ) -> Answer {
        if let Some(answer) = is_slow.run_until_cancelled(&mut call).await {
            return answer;
        }
        // With no room for a task, the request stays open, as it would for any other client.
        let Some(entry) = self.add() else { return call.await };
        let created = CreateTaskResult::new(lock(&entry.state).task.clone());
        tokio::spawn(async move {
            let ending = loop {
                tokio::select! {
                    biased;
                    answer = &mut call => break payload(answer),
                    () = entry.cancelled.cancelled() => break TaskPayload::Cancelled,
                    Ok(()) = progress.changed() => {
                        entry.set(TaskPayload::Working, progress.borrow_and_update().clone());
                    }
                }
            };
            // This is what cancels the cell.
            drop(call);
            entry.set(ending, String::new());
        });
        Ok(CallToolResponse::Task(created))
    }

    pub(super) fn get(&self, id: &str) -> Result<DetailedTask, ErrorData> {
        Ok(lock(&self.find(id)?.state).clone())
    }

    pub(super) fn cancel(&self, id: &str) -> Result<(), ErrorData> {
        self.find(id).map(|entry| entry.cancelled.cancel())
    }

    /// The oldest task that has ended makes room.
    fn add(&self) -> Option<Arc<Entry>> {
        let mut all = lock(&self.0);
        if all.len() >= MAX_TASKS {
            let ended = all.iter().position(|entry| lock(&entry.state).status().is_terminal())?;
            all.remove(ended);
        }
        let (id, now) = (uuid::Uuid::new_v4().to_string(), current_timestamp());
        let task = Task::new(&id, TaskStatus::Working, &now, &now)
            .with_poll_interval_ms(POLL_INTERVAL_MILLISECONDS);
        let state = DetailedTask::new(task, TaskPayload::Working).into();
        all.push_back(Arc::new(Entry { id, state, cancelled: CancellationToken::new() }));
        all.back().cloned()
    }

    fn find(&self, id: &str) -> Result<Arc<Entry>, ErrorData> {
        lock(&self.0).iter().find(|entry| entry.id == id).cloned().ok_or_else(|| {
            let why = format!(
                "Unknown task '{id:.200}'. Only the server that made it has it, among its last {MAX_TASKS}. wait_for_cell gives the session's last cell."
            );
            ErrorData::invalid_params(why, None)
        })
    }
}

impl Entry {
    fn set(&self, payload: TaskPayload, message: String) {
        let mut state = lock(&self.state);
        let mut task = state.task.clone();
        task.last_updated_at = current_timestamp();
        task.status_message = Some(message).filter(|message| !message.is_empty());
        *state = DetailedTask::new(task, payload);
    }
}

fn payload(answer: Answer) -> TaskPayload {
    let object = |value| serde_json::from_value(value).unwrap_or_default();
    match answer {
        Ok(CallToolResponse::Complete(result)) => {
            TaskPayload::Completed { result: object(json!(result)) }
        }
        // The policy has admitted a call before it can be slow.
        Ok(_) => payload(Err(ErrorData::internal_error("The call needs input.", None))),
        Err(error) => TaskPayload::Failed { error: object(json!(error)) },
    }
}
