//! Each message that a guest can send, from its JSON to the words that the host gives it.

use serde::de::DeserializeOwned;
use serde_json::{from_slice, json};
use takeback_session::{Outcome, Refusal, Restored, wording};
use takeback_wire::{self as wire, Event, saved, set_aside};

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    let frame = json!({"file": "a", "cell": 1, "line": 2, "function": "f", "excerpt": ""});
    let died = json!({"Died": {"death": {"Signal": 11}, "stack": [frame, frame]}});
    let mut restored = json!(wire::Restored::default());
    restored["label"] = json!({"AfterCall": 1});
    restored["losses"] = json!([{"kind": "subprocesses_ended", "names": ["a", "b"]}]);
    restored["files"] = json!([{"Partly": {"listed": ["a"], "more": 1}}, {"SetAside": "/a"}]);
    let note = json!({"kind": "cancelled", "result": {"TakenBack": restored}});
    let mut outcome = json!(wire::Outcome::default());
    (outcome["failure"], outcome["notes"]) = (died.clone(), json!([note]));
    let messages = [
        json!({"Answer": outcome}),
        json!({"Answer": restored}),
        json!({"Answer": {"NoFrame": {"failure": died, "cause": "UnknownMark"}}}),
        json!({"Answer": [{"branch": 1, "parent": 0, "job": 7}]}),
        json!({"Refused": {"NoRoomForSnapshot": {"used": 1, "limit": 2, "named": [[1, "a"]]}}}),
        json!({"Output": {"kind": "display", "data": {"image/png": "AA=="}, "metadata": {}}}),
        json!({"Note": note}),
        json!({"kind": "Network", "branch": 1, "cell": 2}),
        json!({"level": "Warning", "text": "a\nb"}),
        json!({"File": {"mode": 420, "modified": {"secs": 1, "nanos": 1}}}),
        json!({"Failed": "a"}),
        json!({"Put": [[wire::Digest::of(b"a"), 1]]}),
    ];
    messages.map(|message| message.to_string().into_bytes()).into()
}

pub(crate) fn read(bytes: &[u8]) -> bool {
    let readers = [
        event(bytes, |outcome: wire::Outcome| Outcome::from(outcome).report()),
        event(bytes, |restored: wire::Restored| Restored::from(restored)),
        event(bytes, |started: wire::Started| {
            started.failed_preloads.first().map(wording::failed_preload)
        }),
        event(bytes, wording::last_error),
        event(bytes, |found: wire::Evaluation| takeback_session::Evaluation::from(found)),
        event(bytes, |history: wire::History| wording::label(history.label)),
        event(bytes, |saved| wording::saved("a", &saved)),
        event(bytes, drop::<wire::Forked>),
        event(bytes, drop::<wire::Difference>),
        event(bytes, drop::<wire::Uploaded>),
        event(bytes, drop::<Vec<wire::BranchInfo>>),
        event(bytes, drop::<Vec<wire::Node>>),
        from_slice::<wire::Hello>(bytes).is_ok(),
        from_slice::<wire::Header>(bytes).is_ok(),
        from_slice::<wire::LogLine>(bytes).is_ok(),
        from_slice::<wire::Chunk>(bytes).is_ok(),
        from_slice::<set_aside::Part>(bytes).is_ok(),
        from_slice::<saved::Message<saved::Summary>>(bytes).is_ok(),
        from_slice::<saved::Message<saved::Resumed>>(bytes).is_ok(),
    ];
    readers.contains(&true)
}

fn event<T: DeserializeOwned, Words>(bytes: &[u8], word: fn(T) -> Words) -> bool {
    match from_slice(bytes) {
        Ok(Event::Answer(answer)) => drop(word(answer)),
        Ok(Event::Refused(refusal)) => drop(Refusal::from(refusal)),
        Ok(Event::Note(note)) => {
            drop(Outcome::from(wire::Outcome { notes: vec![note], ..Default::default() }));
        }
        other => return other.is_ok(),
    }
    true
}
