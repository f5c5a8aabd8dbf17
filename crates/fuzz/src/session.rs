//! The guest's manifest of a saved session, and the documents that it names.

pub(crate) use takeback_supervisor::read_manifest as read;

pub(crate) fn seeds() -> Vec<Vec<u8>> {
    takeback_supervisor::MANIFEST_SAMPLES.map(Vec::from).into()
}
