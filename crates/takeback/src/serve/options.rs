//! The flags of `takeback serve`.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::origin::{HostName, Origin};
use crate::options::Options;
use crate::units::{duration, size};

#[derive(Args)]
pub(crate) struct ServeOptions {
    #[command(flatten)]
    pub(super) http: HttpOptions,
    #[command(flatten, next_help_heading = "Options")]
    pub(super) shared: Options,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Server")]
pub(super) struct HttpOptions {
    /// The address and port to serve on. Port 0 takes a free one, which the log names.
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:8000")]
    pub listen: String,
    /// Bearer tokens, one `name:token` a line. Each name is a grant with sandboxes of its own. Required off loopback. Default: one token that takeback makes, in `serve-token` in your data folder.
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// A host name by which clients reach the server, or * for any. localhost and IP addresses always work.
    #[arg(long = "allowed-host", value_name = "NAME", value_delimiter = ',')]
    pub allowed_hosts: Vec<HostName>,
    /// Let web pages from this origin call the server, such as https://app.example.com.
    #[arg(long = "allowed-origin", value_name = "ORIGIN", value_delimiter = ',')]
    pub allowed_origins: Vec<Origin>,
    /// How many sandboxes to keep started, so that a new session answers at once.
    #[arg(long, value_name = "COUNT", default_value_t = 2, value_parser = clap::value_parser!(u32).range(..=1000))]
    pub pool: u32,
    /// Save a sandbox and end it after this long without a call, such as 90s, 30m or 12h. 0 is never.
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = duration)]
    pub idle_timeout: Duration,
    /// Remove default workspaces that have been unused for this long, and set-aside copies of this age, such as 7d. Default: they stay.
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub keep_workspaces: Option<Duration>,
    /// The most sandboxes of all grants together. The pool comes on top.
    #[arg(long, value_name = "COUNT", default_value_t = 256, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_total_sessions: u32,
    /// The most open connections. Where there are several grants, each may keep half of them busy.
    #[arg(long, value_name = "COUNT", default_value_t = 2048, value_parser = clap::value_parser!(u32).range(4..))]
    pub max_connections: u32,
    /// The largest file that /files takes, and the largest folder that /directories takes or gives.
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = size)]
    pub max_upload: u64,
    /// How long to wait for a request's headers, and for each 16 KB of its body.
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = some_duration)]
    pub read_timeout: Duration,
    /// How long running calls may go on after SIGTERM or Ctrl-C.
    #[arg(long, value_name = "TIME", default_value = "25s", value_parser = duration)]
    pub stop_timeout: Duration,
}

fn some_duration(text: &str) -> Result<Duration, String> {
    Some(duration(text)?).filter(|time| !time.is_zero()).ok_or("it must be above 0".to_owned())
}
