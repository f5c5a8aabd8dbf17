//! Why a process was not saved, or not resumed.

use takeback_wire::{ImageError, ImagePart, ImageStep, list, size};

use super::state::snapshot_error;

pub(super) fn image_error(error: &ImageError) -> String {
    // The guest chooses some of the words.
    format!("Python's process cannot be saved or resumed: {:.600}.", cause(error))
}

/// A clause, with the fix where there is one.
fn cause(error: &ImageError) -> String {
    const GO_BACK: &str = "resume it on a machine like the one that saved it";
    match error {
        ImageError::NotAnImage => "the saved process is not one of takeback's".to_owned(),
        ImageError::CutOff => "the saved process is cut off".to_owned(),
        ImageError::Damaged => "the saved process is damaged".to_owned(),
        ImageError::Newer { part, theirs, ours } => {
            let part = match part {
                ImagePart::Format => "format",
                ImagePart::Library => "snapshot library",
                ImagePart::Kernel => "kernel",
            };
            format!(
                "the saved process has version {theirs} of the {part}, and this release knows only \
                 up to {ours}; upgrade takeback"
            )
        }
        ImageError::OtherProcessor { theirs, ours } => {
            format!("it was saved on {theirs}, and this processor is {ours}; {GO_BACK}")
        }
        ImageError::OtherPageSize { theirs, ours } => format!(
            "it was saved with memory pages of {theirs} bytes, and this machine's have {ours}; {GO_BACK}"
        ),
        ImageError::MissingFeatures { names } => format!(
            "this processor lacks {}, which the saved process may be using; {GO_BACK}",
            list(names, ", ")
        ),
        ImageError::MoreRegisters { feature } => format!(
            "this processor has the registers of {feature}, for which the saved process keeps no \
             room; {GO_BACK}"
        ),
        ImageError::TooLarge { needed, limit } => format!(
            "the saved process needs {} of memory, and the limit is {}; raise --memory",
            size(*needed),
            size(*limit)
        ),
        ImageError::MapsDevice { path } => {
            format!("Python has mapped the memory of the device {path}, which cannot be saved")
        }
        ImageError::AddressesInUse => {
            "Linux keeps addresses that the saved process needs; turn on address space \
             randomization"
                .to_owned()
        }
        ImageError::File { path, error } => {
            format!("{path}, which the saved process had open, could not be written: {error}")
        }
        ImageError::Refused { step, error } => {
            let step = match step {
                ImageStep::Start => "run a program from memory",
                ImageStep::Memory => "map the saved process's memory",
                ImageStep::Descriptors => "give the saved process its open files",
            };
            format!("Linux refused to {step}: {error}")
        }
        ImageError::ProcessEnded => "the process ended, or was stopped, part of the way".to_owned(),
        ImageError::Interrupted => "the transfer of the process was interrupted".to_owned(),
        ImageError::Snapshot(error) => format!("its snapshot failed: {}", snapshot_error(error)),
        ImageError::Os(error) => error.clone(),
    }
}
