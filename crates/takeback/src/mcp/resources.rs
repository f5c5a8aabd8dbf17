//! The toolsets' documents, as MCP resources.

use rmcp::ErrorData;
use rmcp::model::{ListResourcesResult, ReadResourceResult, Resource, ResourceContents};

use crate::tools::Document;

const MARKDOWN: &str = "text/markdown";

pub(super) fn list(documents: &[Document]) -> ListResourcesResult {
    let resources =
        documents.iter().map(|each| Resource::new(each.uri, each.name).with_mime_type(MARKDOWN));
    ListResourcesResult::with_all_items(resources.collect())
}

pub(super) fn read(documents: &[Document], uri: &str) -> Result<ReadResourceResult, ErrorData> {
    let Some(document) = documents.iter().find(|each| each.uri == uri) else {
        let message = format!("Unknown resource '{uri:.200}'. resources/list has those on offer.");
        return Err(ErrorData::resource_not_found(message, None));
    };
    let contents = ResourceContents::text(document.markdown, uri).with_mime_type(MARKDOWN);
    Ok(ReadResourceResult::new(vec![contents]))
}
