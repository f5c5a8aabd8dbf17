//! What the proxy does with each message, apart from any transport.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};
use std::sync::{Mutex, MutexGuard};

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use takeback_policy::{Arguments, Call, Denial, Outcome, Ticket, Verdict};
use takeback_shared::lock;

use super::message::{self, CALL, CANCELLED, INITIALIZE, INVALID_REQUEST, LIST, PARSE_ERROR};
use super::tasks::Tasks;
use crate::policy::asking::{self, Channel, Reply};
use crate::policy::{Guard, Signatures};

pub(super) struct Filter {
    guard: Guard,
    state: Mutex<State>,
}

/// Where a message from the client leads.
#[derive(Debug)]
pub(super) enum Route {
    Server(Vec<u8>),
    Client(Value),
    Nowhere,
}

impl Filter {
    pub(super) fn new(guard: Guard) -> Self {
        Self { guard, state: Mutex::default() }
    }

    pub(super) fn client_sent(&self, mut line: Vec<u8>) -> Route {
        let parsed = message::parse(&line);
        message::flatten(&mut line);
        let request = match parsed {
            Ok(Value::Array(batch)) => return self.batch(line, &batch),
            Ok(request) => request,
            Err(error) => return self.unreadable(&line, &error),
        };
        if let Err(why) = message::check(&request) {
            self.record_malformed(&request);
            return match request.get("id").is_none() && request.is_object() {
                true => Route::Nowhere,
                false => Route::Client(message::error(&request["id"], INVALID_REQUEST, why)),
            };
        }
        let params = &request["params"];
        match request["method"].as_str() {
            Some(CALL) => {
                let state = params["requestState"].as_str();
                let reply = Reply::from_retry(state, &params["inputResponses"]);
                let stripped = (reply != Reply::NotAsked).then(|| without_answer(&line)).flatten();
                return self.call(stripped.unwrap_or(line), request, &reply);
            }
            Some(INITIALIZE) => self.state().channel = Channel::of("", &params["capabilities"]),
            Some(CANCELLED) => return self.cancel(line, &params["requestId"]),
            None if request["id"].as_str().is_some_and(|id| id.starts_with(QUESTION_PREFIX)) => {
                return self.answered(&request);
            }
            _ => self.state().tasks.client_sent(&request),
        }
        Route::Server(line)
    }

    /// Returns the message for the client, which is the same unless it lists a hidden tool.
    pub(super) fn server_sent<'a>(&self, line: &'a [u8]) -> Cow<'a, [u8]> {
        let mut shown = None;
        if let Ok(Response { id, method: None, result }) = serde_json::from_slice(line) {
            self.state().call_answered(&id, result.as_ref());
            // Not only the answer to a known `tools/list`: a client could reuse its id to shake that off.
            if let Some(ResultFields { tools: Some(tools), next_cursor, .. }) = result {
                self.learn_tools(tools, next_cursor.is_null());
                shown = self.without_hidden(line, tools);
            }
        }
        self.state().tasks.server_sent(line);
        shown.map_or(line.into(), Cow::from)
    }

    /// Logs the calls that the server left unanswered as errors.
    pub(super) fn server_ended(&self) {
        self.state().running.drain().for_each(|(_, call)| call.ticket.finish(Outcome::Error));
    }

    /// Logs the calls that are still open as cancelled, and unfinished tasks as interrupted.
    pub(super) fn close(&self) {
        *self.state() = State::default();
    }

    fn call(&self, line: Vec<u8>, request: Value, reply: &Reply) -> Route {
        let (id, params) = (&request["id"], &request["params"]);
        if self.state().running.contains_key(&id.to_string()) {
            self.record_malformed(&request);
            return Route::Client(message::error(id, INVALID_REQUEST, "this id is in use"));
        }
        let resumed = self.state().resume(params);
        let verdict = match resumed {
            Some(ticket) => Verdict::Allow(ticket),
            None => with_call(&request, |call| self.guard.gate.admit(call, reply.answer())),
        };
        let approval = match verdict {
            Verdict::Allow(ticket) => {
                self.state().running.insert(id.to_string(), Running { request, ticket });
                return Route::Server(line);
            }
            Verdict::Deny(denial) => return refusal(&request, &denial),
            Verdict::Ask(approval) => approval,
        };

        let mut state = self.state();
        let capabilities = &params["_meta"]["io.modelcontextprotocol/clientCapabilities"];
        let channel = message::version(&request)
            .map_or(state.channel, |version| Channel::of(version, capabilities))
            .filter(|_| !reply.is_fruitless());
        match channel {
            Some(Channel::InputRequired) => respond(id, asking::input_required(&approval)),
            Some(Channel::Elicitation) if state.asking.len() < MAX_HELD => {
                let key = format!("{QUESTION_PREFIX}{}", uuid::Uuid::new_v4().simple());
                let params = asking::question(&approval);
                state.asking.insert(key.clone(), Held { line, request, approval: approval.id });
                Route::Client(
                    json!({"jsonrpc": "2.0", "id": key, "method": "elicitation/create", "params": params}),
                )
            }
            _ => refusal(&request, &reply.explain(self.guard.needs_approval(&approval))),
        }
    }

    fn answered(&self, response: &Value) -> Route {
        let held = self.state().asking.remove(response["id"].as_str().unwrap_or_default());
        let Some(Held { line, request, approval }) = held else { return Route::Nowhere };
        self.call(line, request, &Reply::from_result(&approval, &response["result"]))
    }

    fn cancel(&self, line: Vec<u8>, id: &Value) -> Route {
        let mut state = self.state();
        state.running.remove(&id.to_string());
        match state.asking.extract_if(|_, held| held.request["id"] == *id).next() {
            // The server never saw this call, and the person need not answer any more.
            Some((key, _)) => Route::Client(
                json!({"jsonrpc": "2.0", "method": CANCELLED, "params": {"requestId": key}}),
            ),
            None => Route::Server(line),
        }
    }

    /// MCP dropped batches in 2025-06-18. One passes only if nothing in it concerns the policy.
    fn batch(&self, line: Vec<u8>, batch: &[Value]) -> Route {
        let is_harmless = |member: &Value| {
            message::check(member).is_ok() && member["method"] != CALL && member["method"] != LIST
        };
        if batch.iter().all(is_harmless) {
            return Route::Server(line);
        }
        let why = "Policy denied: send tools/call and tools/list one at a time, not in a batch.";
        batch.iter().for_each(|member| self.record_malformed(member));
        let requests = batch.iter().filter(|member| member.get("method").is_some());
        let ids = requests.filter_map(|request| request.get("id"));
        let errors: Vec<_> = ids.map(|id| message::error(id, INVALID_REQUEST, why)).collect();
        if errors.is_empty() { Route::Nowhere } else { Route::Client(errors.into()) }
    }

    fn unreadable(&self, line: &[u8], error: &serde_json::Error) -> Route {
        let lenient = |key| {
            let text = message::field(line, key).map_or("", RawValue::get);
            serde_json::from_str(text).unwrap_or(Value::Null)
        };
        self.record_malformed(&json!({"method": lenient("method"), "params": lenient("params")}));
        let code = if error.is_data() { INVALID_REQUEST } else { PARSE_ERROR };
        Route::Client(message::error(&lenient("id"), code, &error.to_string()))
    }

    fn record_malformed(&self, request: &Value) {
        if request["method"] == CALL {
            with_call(request, |call| self.guard.gate.record_refusal(call, "malformed"));
        }
    }

    /// With the last page, the guard can tell which names in the policy are mistakes.
    fn learn_tools(&self, page: &RawValue, is_last: bool) {
        let mut state = self.state();
        for tool in serde_json::from_str::<Vec<Value>>(page.get()).unwrap_or_default() {
            let arguments = tool["inputSchema"]["properties"].as_object().into_iter().flatten();
            let name = tool["name"].as_str().unwrap_or_default().to_owned();
            state.tools.insert(name, arguments.map(|(name, _)| name.clone()).collect());
        }
        if is_last {
            self.guard.set_tools(state.tools.clone());
        }
    }

    /// `None` if there is nothing to hide.
    fn without_hidden(&self, line: &[u8], tools: &RawValue) -> Option<Vec<u8>> {
        let policy = self.guard.gate.policy()?;
        let mut tools: Vec<&RawValue> = serde_json::from_str(tools.get()).ok()?;
        let is_hidden = |tool: &mut &RawValue| {
            let name = message::field(tool.get().as_bytes(), "name").map_or("", RawValue::get);
            serde_json::from_str::<String>(name).is_ok_and(|name| policy.hides(&name))
        };
        tools.extract_if(.., is_hidden).last()?;
        let tools = serde_json::value::to_raw_value(&tools).ok()?;
        message::edit(line, "result", |result| _ = result.insert("tools".to_owned(), &tools))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }
}

const QUESTION_PREFIX: &str = "takeback-approval-";
const MAX_HELD: usize = 100;

#[derive(Default)]
struct State {
    /// From the handshake, for revisions that have one.
    channel: Option<Channel>,
    /// Calls that the server has, by their ids.
    running: HashMap<String, Running>,
    /// Calls that wait for a person, by the ids of our questions.
    asking: HashMap<String, Held>,
    /// Calls that the server answered with `input_required`, and its `requestState`.
    suspended: VecDeque<(Running, Value)>,
    tasks: Tasks,
    /// From the pages of the server's list of tools.
    tools: Signatures,
}

impl State {
    fn call_answered(&mut self, id: &Value, result: Option<&ResultFields<'_>>) {
        let Some(call) = self.running.remove(&id.to_string()) else { return };
        let Some(result) = result else { return call.ticket.finish(Outcome::Error) };
        // Revision 2025-11-25 has the task under a key of its own.
        let task =
            if result.result_type == "task" { &result.task_id } else { &result.task["taskId"] };
        if result.result_type == "input_required" {
            self.suspended.truncate(MAX_HELD - 1);
            self.suspended.push_front((call, result.request_state.clone()));
        } else if task.is_string() {
            self.tasks.begin(task.clone(), call.ticket);
        } else {
            call.ticket.finish(if result.is_error == true { Outcome::Error } else { Outcome::Ok });
        }
    }

    /// A call repeated because the server wanted input is the same call: charged and approved once.
    fn resume(&mut self, params: &Value) -> Option<Ticket> {
        params.get("requestState").or(params.get("inputResponses"))?;
        let place = self.suspended.iter().position(|(call, state)| {
            let same = |key| call.request["params"][key] == params[key];
            *state == params["requestState"] && same("name") && same("arguments")
        })?;
        self.suspended.remove(place).map(|(call, _)| call.ticket)
    }
}

struct Running {
    request: Value,
    ticket: Ticket,
}

struct Held {
    line: Vec<u8>,
    request: Value,
    approval: String,
}

#[derive(Deserialize)]
struct Response<'a> {
    id: Value,
    method: Option<String>,
    #[serde(borrow)]
    result: Option<ResultFields<'a>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ResultFields<'a> {
    is_error: Value,
    result_type: Value,
    request_state: Value,
    task_id: Value,
    task: Value,
    next_cursor: Value,
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
}

fn with_call<T>(request: &Value, action: impl FnOnce(&Call<'_>) -> T) -> T {
    let none = Arguments::new();
    let params = &request["params"];
    let tool = params["name"].as_str().unwrap_or_default();
    action(&Call::local(tool, params["arguments"].as_object().unwrap_or(&none)))
}

/// The server never asked our question, and would reject its answer.
fn without_answer(line: &[u8]) -> Option<Vec<u8>> {
    message::edit(line, "params", |params| {
        params.retain(|key, _| key != "requestState" && key != "inputResponses");
    })
}

fn refusal(request: &Value, denial: &Denial) -> Route {
    let mut result =
        json!({"content": [{"type": "text", "text": denial.to_string()}], "isError": true});
    if message::version(request).is_some_and(asking::is_stateless) {
        result["resultType"] = "complete".into();
    }
    respond(&request["id"], result)
}

fn respond(id: &Value, result: Value) -> Route {
    Route::Client(json!({"jsonrpc": "2.0", "id": id, "result": result}))
}
