//! One tool: its definition, made from its argument type, and its handler.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, bail};
use futures::FutureExt;
use futures::future::BoxFuture;
use rmcp::model::{JsonObject, ToolAnnotations};
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Value, json};

use super::call::Call;
use super::cell_reply;
use super::long_cell::RunningReply;
use super::reply::Reply;

pub(crate) struct Tool {
    pub definition: rmcp::model::Tool,
    pub session: SessionUse,
    /// Set if its work runs on when `wait` has passed.
    pub running_reply: Option<RunningReply>,
    /// False for a call that has no need to wait for a cell that runs on.
    pub runs_a_cell: fn(&JsonObject) -> bool,
    handler: Box<Handler>,
    check: Option<Box<Check>>,
    pub error_reply: fn(String) -> Reply,
}

/// A call whose arguments were found good. Nothing runs until it is awaited.
pub(crate) type Work = BoxFuture<'static, anyhow::Result<Reply>>;

/// What a tool does to its surroundings, for MCP's annotations.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Effect {
    Reads,
    /// Makes something, and loses nothing.
    Adds,
    Changes,
    RunsCode,
}

/// A timeout, written as a number of seconds.
#[derive(Clone, Copy)]
pub(crate) struct Seconds(pub Duration);

/// How long a call stays open, written as a number of seconds. Unlike a timeout, it may be 0.
#[derive(Clone, Copy)]
pub(crate) struct Wait(pub Duration);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SessionUse {
    InTurn,
    /// Acts on a cell that an earlier call started, and holds the turn only to find it.
    FollowsCell,
    /// Takes the turn itself, so as to end it before its reply.
    OwnTurn,
    /// Must be named, and is not waited for.
    Named,
    None,
}

type Check = dyn Fn(&Call, JsonObject) -> anyhow::Result<()> + Send + Sync;
type Handler = dyn Fn(Call, JsonObject) -> anyhow::Result<Work> + Send + Sync;

impl Tool {
    /// The doc comments and defaults of `Arguments` become the schema, and `session` is added.
    /// An `Err` from the handler becomes a reply with `isError`.
    pub(crate) fn new<Arguments, Handling>(
        name: &'static str,
        effect: Effect,
        description: &'static str,
        handler: impl Fn(Call, Arguments) -> Handling + Send + Sync + 'static,
    ) -> Self
    where
        Arguments: DeserializeOwned + JsonSchema,
        Handling: Future<Output = anyhow::Result<Reply>> + Send + 'static,
    {
        let handler = move |call, arguments| Ok(handler(call, parse(arguments)?).boxed());
        Self::with_handler::<Arguments>(name, effect, description, Box::new(handler))
    }

    /// As [`Self::new`], and `timeout` is added too, and handed over beside the other arguments.
    pub(crate) fn timed<Arguments, Handling>(
        name: &'static str,
        effect: Effect,
        description: &'static str,
        default: Seconds,
        handler: impl Fn(Call, Seconds, Arguments) -> Handling + Send + Sync + 'static,
    ) -> Self
    where
        Arguments: DeserializeOwned + JsonSchema,
        Handling: Future<Output = anyhow::Result<Reply>> + Send + 'static,
    {
        let handler = move |call, mut arguments: JsonObject| {
            let timeout = arguments.shift_remove("timeout").map(Seconds::deserialize).transpose();
            let timeout = timeout.map_err(|error| anyhow!("Wrong argument `timeout`: {error}."))?;
            Ok(handler(call, timeout.unwrap_or(default), parse(arguments)?).boxed())
        };
        let mut tool =
            Self::with_handler::<Arguments>(name, effect, description, Box::new(handler));
        Arc::make_mut(&mut tool.definition.input_schema)["properties"]["timeout"] =
            json!({"type": "number", "default": default});
        tool
    }

    fn with_handler<Arguments: JsonSchema>(
        name: &'static str,
        effect: Effect,
        description: &'static str,
        handler: Box<Handler>,
    ) -> Self {
        let schema = input_schema::<Arguments>();
        let mut annotations = ToolAnnotations::new()
            .read_only(effect == Effect::Reads)
            .open_world(effect == Effect::RunsCode);
        if effect != Effect::Reads {
            annotations = annotations.destructive(effect != Effect::Adds);
        }
        let definition =
            rmcp::model::Tool::new(name, description, schema).with_annotations(annotations);
        Self {
            definition,
            session: SessionUse::InTurn,
            running_reply: None,
            runs_a_cell: |_| true,
            handler,
            check: None,
            error_reply: Reply::error,
        }
    }

    /// Adds a quick test that a call can work at all, so that nobody is asked to approve one that
    /// cannot. It runs before the policy and out of turn, so it must change nothing.
    pub(crate) fn with_check<Arguments: DeserializeOwned>(
        self,
        check: impl Fn(&Call, &Arguments) -> anyhow::Result<()> + Send + Sync + 'static,
    ) -> Self {
        let check = move |call: &Call, arguments| check(call, &parse(arguments)?);
        Self { check: Some(Box::new(check)), ..self }
    }

    /// Adds `wait`. Once that has passed, the call replies with the output so far, its work runs
    /// on, and `wait_for_cell` gives the work's own reply.
    pub(crate) fn with_wait(self) -> Self {
        self.with_running_reply(cell_reply::running)
    }

    /// As [`Self::with_wait`], for a tool whose replies have a shape of their own.
    pub(crate) fn with_running_reply(self, running_reply: RunningReply) -> Self {
        Self { running_reply: Some(running_reply), ..self.with_wait_argument() }
    }

    /// Adds `wait`, and leaves it to the handler to keep to [`Call::wait`].
    pub(crate) fn with_wait_argument(mut self) -> Self {
        Arc::make_mut(&mut self.definition.input_schema)["properties"]["wait"] =
            json!({"type": "number", "description": "Reply after this many seconds, and run on."});
        self
    }

    /// For a tool that waits for a cell or interrupts one, which is allowed wherever the cell was.
    pub(crate) fn following_a_cell(self) -> Self {
        Self { session: SessionUse::FollowsCell, ..self.with_error_reply(cell_reply::failed) }
    }

    pub(crate) fn taking_own_turn(self) -> Self {
        Self { session: SessionUse::OwnTurn, ..self }
    }

    /// Puts `wrapper` around the work of each call.
    pub(crate) fn wrap(self, wrapper: impl Fn(Call, Work) -> Work + Send + Sync + 'static) -> Self {
        let inner = self.handler;
        let handler = move |call: Call, given| Ok(wrapper(call.clone(), inner(call, given)?));
        Self { handler: Box::new(handler), ..self }
    }

    /// For a tool whose errors have a shape of their own, wrong arguments included.
    pub(crate) fn with_error_reply(self, error_reply: fn(String) -> Reply) -> Self {
        Self { error_reply, ..self }
    }

    pub(crate) fn reply_to_error(&self, error: &anyhow::Error) -> Reply {
        (self.error_reply)(format!("{error:#}"))
    }

    pub(crate) fn with_output_schema(mut self, schema: Value) -> Self {
        self.definition.output_schema = schema.as_object().cloned().map(Arc::new);
        self
    }

    /// For a tool that touches no session, and so has no such argument and waits for none.
    pub(crate) fn without_session(mut self) -> Self {
        if let Some(Value::Object(properties)) =
            Arc::make_mut(&mut self.definition.input_schema).get_mut("properties")
        {
            properties.shift_remove("session");
        }
        Self { session: SessionUse::None, ..self }
    }

    /// For a tool that must be told its session, and acts on it even in the middle of a cell.
    pub(crate) fn with_named_session(mut self) -> Self {
        Arc::make_mut(&mut self.definition.input_schema)
            .insert("required".into(), json!(["session"]));
        Self { session: SessionUse::Named, ..self }
    }

    pub(crate) fn name(&self) -> &str {
        &self.definition.name
    }

    /// Each argument's name and schema.
    pub(crate) fn arguments(&self) -> impl Iterator<Item = (&String, &Value)> {
        let properties = self.definition.input_schema.get("properties");
        properties.and_then(Value::as_object).into_iter().flatten()
    }

    /// Must come before the policy, so that it judges what will run.
    pub(crate) fn tighten(&self, arguments: &mut JsonObject) {
        for (name, schema) in self.arguments() {
            arguments.get_mut(name).into_iter().for_each(|it| super::loose::tighten(it, schema));
        }
    }

    pub(crate) fn fill_defaults(&self, arguments: &mut JsonObject) {
        for (name, schema) in self.arguments().filter(|(_, schema)| !schema["default"].is_null()) {
            arguments.entry(name).or_insert_with(|| schema["default"].clone());
        }
    }

    /// The error of the test that [`Self::with_check`] added, if it fails.
    pub(crate) fn check(&self, call: &Call, arguments: JsonObject) -> anyhow::Result<()> {
        self.check.as_ref().map_or(Ok(()), |check| check(call, arguments))
    }

    /// Parses the arguments, which no longer hold `session`.
    pub(crate) fn prepare(&self, call: Call, arguments: JsonObject) -> anyhow::Result<Work> {
        let known: Vec<&String> = self.arguments().map(|(name, _)| name).collect();
        if let Some(unknown) = arguments.keys().find(|name| !known.contains(name)) {
            let known = takeback_wire::list(&known, ", ");
            let tool = self.name();
            bail!("Unknown argument `{unknown:.200}`. The arguments of {tool} are: {known}.");
        }
        (self.handler)(call, arguments)
    }
}

impl Seconds {
    const MAX_SECONDS: f64 = 7.0 * 24.0 * 3600.0;

    pub(crate) const fn of<const SECONDS: u64>() -> Self {
        Self(Duration::from_secs(SECONDS))
    }
}

impl<'de> Deserialize<'de> for Seconds {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)?.as_f64() {
            Some(seconds) if seconds > 0.0 && seconds <= Self::MAX_SECONDS => {
                Ok(Self(Duration::from_secs_f64(seconds)))
            }
            _ => Err(Error::custom(format!(
                "expected a number of seconds, above 0 and at most {}",
                Self::MAX_SECONDS
            ))),
        }
    }
}

impl Wait {
    /// `seconds` is None for what is no number.
    pub(crate) fn new(seconds: Option<f64>) -> Result<Self, String> {
        let most = Seconds::MAX_SECONDS;
        let seconds = seconds.filter(|seconds| (0.0..=most).contains(seconds));
        let wait = seconds.map(|seconds| Self(Duration::from_secs_f64(seconds.abs())));
        wait.ok_or_else(|| format!("expected a number of seconds, from 0 to {most}"))
    }
}

impl Serialize for Seconds {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self.0.subsec_nanos() {
            0 => serializer.serialize_u64(self.0.as_secs()),
            _ => serializer.serialize_f64(self.0.as_secs_f64()),
        }
    }
}

impl JsonSchema for Seconds {
    fn schema_name() -> Cow<'static, str> {
        "Seconds".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        schemars::json_schema!({"type": "number", "description": "Seconds."})
    }
}

/// Every word of a schema costs the agent tokens, so what says nothing is left out.
fn input_schema<Arguments: JsonSchema>() -> JsonObject {
    let trim = RecursiveTransform(|schema: &mut Schema| {
        ["title", "format"].into_iter().for_each(|key| drop(schema.remove(key)));
    });
    let settings = SchemaSettings::draft2020_12()
        .with_transform(trim)
        .with(|settings| (settings.inline_subschemas, settings.meta_schema) = (true, None));
    let root = settings.into_generator().into_root_schema_for::<Arguments>();
    let mut schema = root.as_object().cloned().unwrap_or_default();
    schema.shift_remove("description");
    let properties = schema.entry("properties").or_insert_with(|| json!({}));
    properties["session"] = json!({"type": "string"});
    schema
}

fn parse<Arguments: DeserializeOwned>(arguments: JsonObject) -> anyhow::Result<Arguments> {
    serde_path_to_error::deserialize(Value::Object(arguments)).map_err(explain)
}

fn explain(error: serde_path_to_error::Error<serde_json::Error>) -> anyhow::Error {
    let (path, reason) = (error.path().to_string(), error.into_inner().to_string());
    if let Some(name) = reason.strip_prefix("missing field ") {
        return anyhow!("Missing argument {name}.");
    }
    let reason = reason
        .replace("unknown variant", "there is no choice")
        .replace("expected usize", "expected a whole number")
        .replace("expected u64", "expected a whole number, 0 or more");
    anyhow!("Wrong argument `{path}`: {reason:.500}.")
}
