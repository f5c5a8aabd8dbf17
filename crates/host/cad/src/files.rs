//! Turns objects into the bytes of CAD files, and files into objects.

use anyhow::Context;
use serde_json::json;

use crate::model::{Answer, COPY, Model, STEP, answer_of};

impl Model {
    /// One file for each format, of `step`, `stl` and `3mf`. The name `*` is all the objects.
    pub async fn export(
        &self,
        name: &str,
        formats: &[&str],
    ) -> anyhow::Result<Answer<Vec<Vec<u8>>>> {
        let arguments = json!({"name": name, "formats": formats});
        let (outcome, bytes) = self.run(COPY, "export.export", arguments).await?;
        let Answer { value: sizes, notes } = answer_of::<Vec<usize>>(outcome)?;
        let mut rest = &bytes[..];
        let files = (0..formats.len())
            .map(|index| Some(rest.split_off(..*sizes.get(index)?)?.to_vec()))
            .collect::<Option<_>>();
        Ok(Answer { value: files.context("The sandbox sent less than it announced.")?, notes })
    }

    /// Registers the file at `path` in the workspace as `name`. An error calls it `shown_as`.
    pub async fn import(
        &self,
        path: &str,
        format: &str,
        encoding: &str,
        name: &str,
        shown_as: &str,
    ) -> anyhow::Result<Answer> {
        let arguments = json!({
            "path": path, "format": format, "encoding": encoding, "name": name, "shown_as": shown_as,
        });
        self.ask(STEP, "importing.import_file", arguments).await
    }
}
