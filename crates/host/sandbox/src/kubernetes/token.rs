//! The bearer token for the API server, which may change while we run.

use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::sync::Mutex;

pub(super) enum Source {
    None,
    Fixed(String),
    /// Read each time, since the kubelet replaces it every hour or so.
    File(PathBuf),
    Plugin(Plugin),
}

/// A command that prints a token, as the kubeconfigs of cloud providers name.
pub(super) struct Plugin {
    program: PathBuf,
    arguments: Vec<String>,
    variables: Vec<(String, String)>,
    /// With the time at which to renew it.
    latest: Mutex<Option<(String, Timestamp)>>,
}

impl Source {
    pub(super) async fn token(&self) -> anyhow::Result<Option<String>> {
        Ok(Some(match self {
            Self::None => return Ok(None),
            Self::Fixed(token) => token.clone(),
            Self::File(file) => {
                let cannot = || format!("cannot read the token in '{}'", file.display());
                takeback_shared::text::read(file).with_context(cannot)?.trim().to_owned()
            }
            Self::Plugin(plugin) => plugin.token().await.with_context(|| {
                format!("the kubeconfig's command '{}' gave no token", plugin.program.display())
            })?,
        }))
    }

    /// For when the API server has refused the token.
    pub(super) async fn forget(&self) {
        if let Self::Plugin(plugin) = self {
            plugin.latest.lock().await.take();
        }
    }
}

impl Plugin {
    pub(super) fn new(exec: &Value, kubeconfig: &Path, cluster: &Value) -> anyhow::Result<Self> {
        let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let list = |field: &str| exec[field].as_array().into_iter().flatten();
        let command = exec["command"].as_str().context("its exec plugin has no command")?;
        let mut request = json!({
            "apiVersion": exec["apiVersion"],
            "kind": "ExecCredential",
            "spec": {"interactive": false},
        });
        if exec["provideClusterInfo"] == true {
            request["spec"]["cluster"] = cluster.clone();
        }
        let variables = list("env").map(|each| (text(&each["name"]), text(&each["value"])));
        Ok(Self {
            program: match kubeconfig.parent() {
                Some(folder) if command.contains('/') => folder.join(command),
                _ => command.into(),
            },
            arguments: list("args").map(text).collect(),
            variables: variables
                .chain([("KUBERNETES_EXEC_INFO".to_owned(), request.to_string())])
                .collect(),
            latest: Mutex::default(),
        })
    }

    async fn token(&self) -> anyhow::Result<String> {
        let mut latest = self.latest.lock().await;
        if let Some((token, _)) = latest.as_ref().filter(|(_, until)| Timestamp::now() < *until) {
            return Ok(token.clone());
        }
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).envs(self.variables.iter().cloned());
        let run = command.stdin(Stdio::null()).kill_on_drop(true).output();
        let output = tokio::time::timeout(Duration::from_secs(60), run).await??;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        let answer: Value = serde_json::from_slice(&output.stdout)?;
        let token = answer["status"]["token"].as_str().context("only tokens are supported")?;
        let expiry = answer["status"]["expirationTimestamp"].as_str();
        let expiry = expiry.map_or(Ok(Timestamp::MAX), str::parse)?;
        *latest = Some((token.to_owned(), expiry.checked_sub(Duration::from_secs(30))?));
        Ok(token.to_owned())
    }
}
