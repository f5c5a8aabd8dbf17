//! What is known of real clients, by their `clientInfo.name`. Any other gets what the spec describes.

use std::time::Duration;

use rmcp::model::Implementation;

pub(super) struct KnownClient {
    pub name: &'static str,
    /// The row holds for this major and minor version, and later ones. The first row that holds counts.
    since: [u32; 2],
    /// After which it gives up on a call, unless its user has set another.
    pub time_limit: Option<Duration>,
    pub cap: Option<Cap>,
    /// Whether its model gets `structuredContent` in place of the content blocks.
    pub prefers_structured: bool,
}

/// How much text of one result a client passes on uncut.
#[derive(Clone, Copy)]
pub(super) struct Cap {
    pub success: usize,
    pub error: usize,
    /// What a character counts for.
    pub measure: fn(char) -> usize,
}

const CLIENTS: &[KnownClient] = &[
    // Measured on 2.1.358: it swaps a result of over 50,000 characters for a preview, and that
    // includes a line of its own for each picture. It cuts the middle of a longer error to 10,000.
    // It waits for hours in a terminal, but 60 s in the desktop app, under the same name:
    // https://github.com/anthropics/claude-code/issues/63379
    KnownClient {
        name: "claude-code",
        time_limit: seconds(60),
        cap: Some(Cap { success: 45_000, error: 10_000, measure: char::len_utf16 }),
        prefers_structured: true,
        ..PLAIN
    },
    // Measured on 0.173. Each model that it knows gets 10,000 tokens, counted as four bytes each.
    CODEX,
    // It gave up sooner before https://github.com/openai/codex/pull/28234, of June 2026.
    KnownClient { since: [0, 0], time_limit: seconds(60), ..CODEX },
    // Claude Desktop and claude.ai. https://claude.com/docs/connectors/faq gives about 150,000
    // characters and 300 s, but users measure 60 s to 240 s:
    // https://github.com/anthropics/claude-code/issues/22542 and /44032
    KnownClient {
        name: "claude-ai",
        time_limit: seconds(60),
        cap: Some(Cap { success: 140_000, error: 140_000, measure: char::len_utf16 }),
        ..PLAIN
    },
    // It drops the text blocks: microsoft/vscode at 027907c, mcpLanguageModelToolContribution.ts.
    KnownClient { name: "Visual Studio Code", prefers_structured: true, ..PLAIN },
    KnownClient { name: "Visual-Studio-Code", prefers_structured: true, ..PLAIN },
    // https://github.com/anomalyco/opencode/pull/32074
    KnownClient { name: "opencode", prefers_structured: true, ..PLAIN },
    // https://github.com/github/copilot-cli/issues/3258
    KnownClient { name: "github-copilot-developer", prefers_structured: true, ..PLAIN },
    // MCP_DEFAULT_TIMEOUT_MSEC in its mcp-client.ts.
    KnownClient { name: "gemini-cli-mcp-client", time_limit: seconds(600), ..PLAIN },
    // DEFAULT_MCP_TIMEOUT_SECONDS in its source.
    KnownClient { name: "Cline", time_limit: seconds(60), ..PLAIN },
    // REQUEST_TIMEOUT in zed-industries/zed at 05aa1a7, crates/context_server/src/client.rs.
    KnownClient { name: "Zed", time_limit: seconds(60), ..PLAIN },
    // Only the name is known, from https://github.com/apify/mcp-client-capabilities, as are the
    // names above. That is enough to learn its time limit from a cancelled call.
    KnownClient { name: "cursor-vscode", ..PLAIN },
];

const CODEX: KnownClient = KnownClient {
    name: "codex-mcp-client",
    since: [0, 163],
    time_limit: seconds(300),
    cap: Some(Cap { success: 40_000, error: 40_000, measure: char::len_utf8 }),
    prefers_structured: true,
};

const PLAIN: KnownClient =
    KnownClient { name: "", since: [0, 0], time_limit: None, cap: None, prefers_structured: false };

impl KnownClient {
    pub(super) fn find(client: &Implementation) -> Option<&'static Self> {
        let mut numbers = client.version.split('.').map(|part| part.parse().unwrap_or(0));
        let version: [u32; 2] = std::array::from_fn(|_| numbers.next().unwrap_or(0));
        CLIENTS.iter().find(|known| known.name == client.name && known.since <= version)
    }
}

const fn seconds(count: u64) -> Option<Duration> {
    Some(Duration::from_secs(count))
}
