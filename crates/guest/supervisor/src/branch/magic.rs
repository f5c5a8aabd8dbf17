//! `%undo`, `%snapshot` and `%restore`. They replace the process, so Python cannot run them.

use super::Branch;
use crate::caller::Caller;
use takeback_wire::{Cause, Cell, Failure, Outcome, Point, Raised, Refusal, list};

impl Branch {
    /// None for any other cell.
    pub(super) async fn run_magic(&mut self, cell: &Cell, caller: &mut Caller) -> Option<Outcome> {
        let is_code = |line: &&str| !line.is_empty() && !line.starts_with('#');
        let mut lines = cell.code.lines().map(str::trim).filter(is_code);
        let line = lines.next()?.strip_prefix('%').filter(|_| lines.next().is_none())?;
        let line = line.split_once(" # ").map_or(line, |(line, _comment)| line);
        let (magic, argument) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        let files = argument.split_whitespace().any(|word| word == "--files");
        let argument = argument.replacen("--files", "", usize::from(files));
        let argument = argument.trim().trim_matches(['"', '\'']);
        let result = match (magic, argument) {
            ("undo", steps) => match if steps.is_empty() { Ok(1) } else { steps.parse() } {
                Ok(steps) => self.undo(steps, files).await.map(|restored| restored.to_string()),
                Err(_) => Err(Refusal::other("%undo takes a number of steps, as in `%undo 2`.")),
            },
            ("snapshot", "") => {
                Ok(format!("Snapshots: {}.", list(&self.named.keys().collect::<Vec<_>>(), ", ")))
            }
            ("snapshot", name) => self.save(name.to_owned()).await.map(|saved| saved.report(name)),
            ("restore", name) => {
                let restored = self.restore(&Point::Named(name.to_owned()), files).await;
                restored.map(|restored| format!("Snapshot '{name}' restored. {restored}"))
            }
            _ => return None,
        };
        if cell.rich {
            self.output.start_forwarding();
        }
        let failure =
            result.map(|text| self.output.print(false, format!("{text}\n").as_bytes())).err();
        let failure = failure.map(|Refusal { message, .. }| {
            let traceback = format!("UsageError: {message}");
            let error =
                Raised { name: "UsageError".into(), message, traceback, ..Raised::default() };
            Failure { cause: Cause::Exception, summary: None, error }
        });
        caller.forward(&self.output).await;
        let (text, images) = self.output.finish();
        Some(Outcome { text, images, failure, state: self.present.id, ..Outcome::default() })
    }
}
