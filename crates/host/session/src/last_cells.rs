//! How each branch's last cell ended, so that a save keeps a reply that nobody has read.

use std::collections::BTreeMap;
use std::sync::Mutex;

use takeback_shared::lock;
use takeback_store::LastReply;

const MAX_REPLY_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(crate) struct LastCells(Mutex<BTreeMap<u32, LastCell>>);

struct LastCell {
    reply: Option<LastReply>,
    /// What there is to say about it, until a cell ends in the resumed session.
    before_resume: Option<String>,
}

impl LastCells {
    pub(crate) fn record(&self, branch: u32, cell: u32, failed: bool, mut text: String) {
        text.drain(..text.ceil_char_boundary(text.len().saturating_sub(MAX_REPLY_BYTES)));
        let reply = Some(LastReply { cell, failed, text });
        lock(&self.0).insert(branch, LastCell { reply, before_resume: None });
    }

    pub(crate) fn resume(&self, branch: u32, reply: Option<LastReply>, words: String) {
        lock(&self.0).insert(branch, LastCell { reply, before_resume: Some(words) });
    }

    pub(crate) fn forget(&self, branch: u32) {
        lock(&self.0).remove(&branch);
    }

    pub(crate) fn before_resume(&self, branch: u32) -> Option<String> {
        lock(&self.0).get(&branch)?.before_resume.clone()
    }

    pub(crate) fn replies(&self) -> BTreeMap<u32, LastReply> {
        let all = lock(&self.0);
        all.iter().filter_map(|(branch, last)| Some((*branch, last.reply.clone()?))).collect()
    }
}
