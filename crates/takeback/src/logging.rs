//! Logs go to standard error, since standard output may be the MCP stream.

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// `TAKEBACK_LOG` takes a level, such as `debug`, or a list such as `takeback=debug,rmcp=info`.
pub(crate) fn start() {
    let chosen = std::env::var("TAKEBACK_LOG").ok().and_then(|filter| filter.parse().ok());
    let filter: Targets =
        chosen.unwrap_or_else(|| Targets::new().with_target("takeback", Level::INFO));
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    tracing_subscriber::registry().with(lines.log_internal_errors(false)).with(filter).init();
}
