//! Calls that the server turned into tasks. Each is logged when its task is seen to end.

use std::collections::VecDeque;

use serde_json::Value;
use takeback_policy::{Outcome, Ticket};

/// Each holds a file open while there is an audit log.
const MAX_TASKS: usize = 500;

#[derive(Default)]
pub(super) struct Tasks(VecDeque<Task>);

impl Tasks {
    pub(super) fn begin(&mut self, id: Value, ticket: Ticket) {
        self.0.truncate(MAX_TASKS - 1);
        let outcome = Outcome::Interrupted;
        self.0.push_front(Task { id, ticket, result_request: None, outcome });
    }

    pub(super) fn client_sent(&mut self, request: &Value) {
        let Some(task) = self.0.iter_mut().find(|task| task.id == request["params"]["taskId"])
        else {
            return;
        };
        match request["method"].as_str() {
            Some("tasks/result") => task.result_request = Some(request["id"].clone()),
            Some("tasks/cancel") => task.outcome = Outcome::Cancelled,
            _ => {}
        }
    }

    /// A task's status comes in an answer about it, in a list of tasks, or in a notification.
    pub(super) fn server_sent(&mut self, line: &[u8]) {
        if self.0.is_empty() {
            return;
        }
        let message: Value = serde_json::from_slice(line).unwrap_or_default();
        let (result, is_answer) = (&message["result"], message["method"].is_null());
        let listed = result["tasks"].as_array().into_iter().flatten();
        for report in [result, &result["task"], &message["params"]].into_iter().chain(listed) {
            let outcome = match report["status"].as_str() {
                Some("completed") if report["result"]["isError"] != true => Outcome::Ok,
                Some("completed" | "failed") => Outcome::Error,
                Some("cancelled") => Outcome::Cancelled,
                _ => continue,
            };
            self.end(|task| task.id == report["taskId"], outcome);
        }
        let is_ok = result.is_object() && result["isError"] != true;
        let is_result =
            |task: &Task| is_answer && task.result_request.as_ref() == Some(&message["id"]);
        self.end(is_result, if is_ok { Outcome::Ok } else { Outcome::Error });
    }

    fn end(&mut self, is_it: impl Fn(&Task) -> bool, outcome: Outcome) {
        if let Some(mut task) = self.0.iter().position(is_it).and_then(|place| self.0.remove(place))
        {
            task.outcome = outcome;
        }
    }
}

struct Task {
    id: Value,
    ticket: Ticket,
    /// The id of the `tasks/result` request whose answer is the call's, in revision 2025-11-25.
    result_request: Option<Value>,
    /// As far as it is known.
    outcome: Outcome,
}

impl Drop for Task {
    fn drop(&mut self) {
        std::mem::take(&mut self.ticket).finish(self.outcome);
    }
}
