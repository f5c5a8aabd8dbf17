//! `takeback proxy`: the policy in front of any other MCP server.

mod child;
mod client;
mod filter;
mod headers;
mod http;
mod message;
mod tasks;
#[cfg(test)]
mod tests;
mod upstream;

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, ensure};
use clap::{ArgGroup, Args};
use reqwest::Url;
use reqwest::header::{HeaderName, HeaderValue};

use crate::policy::PolicyOptions;
use crate::signals::StopSignals;
use filter::Filter;

#[derive(Args)]
#[command(group = ArgGroup::new("server").required(true))]
#[command(mut_arg("policy", |policy| policy.required(true)))]
pub(crate) struct ProxyCommand {
    /// The URL of an HTTP server, instead of a command.
    #[arg(long, value_name = "URL", group = "server", value_parser = parse_url)]
    upstream: Option<Url>,
    /// A header for each request to --upstream; repeatable.
    #[arg(
        long,
        value_name = "NAME: VALUE",
        env = "TAKEBACK_UPSTREAM_HEADER",
        hide_env_values = true
    )]
    header: Vec<String>,
    /// The command that starts a stdio server.
    #[arg(last = true, group = "server")]
    command: Vec<String>,
    #[command(flatten)]
    options: PolicyOptions,
}

impl ProxyCommand {
    pub(crate) async fn run(self) -> anyhow::Result<ExitCode> {
        let filter = Arc::new(Filter::new(self.options.open(&[])?.context("--policy is missing")?));
        let mut signals = StopSignals::new()?;
        let stop = signals.next();
        let ended = match self.upstream {
            Some(url) => {
                let headers =
                    self.header.iter().map(|text| parse_header(text)).collect::<Result<_, _>>()?;
                http::run(filter.clone(), url, headers, stop).await.map(|()| ExitCode::SUCCESS)
            }
            None => child::run(filter.clone(), &self.command, stop).await,
        };
        filter.close();
        ended
    }
}

fn parse_url(text: &str) -> anyhow::Result<Url> {
    let url: Url = text.parse()?;
    ensure!(["http", "https"].contains(&url.scheme()), "it must start with http:// or https://");
    Ok(url)
}

/// The error leaves the text out, as it is often a secret.
fn parse_header(text: &str) -> anyhow::Result<(HeaderName, HeaderValue)> {
    let parsed = text
        .split_once(':')
        .and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?)));
    parsed.context("--header must be like 'Authorization: Bearer TOKEN'")
}
