//! The vDSO: code of the running Linux, at an address that libc has noted.
//!
//! Under the same Linux, the new one is moved to where the old one was. Under another, a copy of
//! the old one stands there, and each of its functions jumps to the new one's.

use std::collections::BTreeMap;
use std::ops::Range;

use takeback_wire::Digest;

use crate::Result;
use crate::agent::Agent;
use crate::format::{Extent, Vdso};
use crate::maps::Mapping;
use crate::processor::{self, FAR_JUMP_BYTES};

impl Vdso {
    /// That of the agent's process, with its code.
    pub(crate) fn read(agent: &mut Agent, mappings: &[Mapping]) -> Result<Option<(Self, Vec<u8>)>> {
        let Some(own) = mappings.iter().find(|each| each.is_named("[vdso")) else {
            return Ok(None);
        };
        agent.request_memory(&own.range);
        let bytes = agent.read(own.length())?;
        let named = |each: &Mapping| (each.path.to_string_lossy().into_owned(), each.range.clone());
        let (functions, spare) = functions(&bytes).unwrap_or_default();
        let areas = mappings.iter().filter(|each| each.is_vdso()).map(named).collect();
        let code = Extent(own.range.start, bytes.len() as u32, Digest::of(&bytes));
        Ok(Some((Self { areas, code, functions, spare }, bytes)))
    }

    pub(crate) fn span(&self) -> Range<u64> {
        let ranges = || self.areas.iter().map(|(_, range)| range);
        ranges().next().map_or(0, |first| first.start)
            ..ranges().next_back().map_or(0, |last| last.end)
    }

    pub(crate) fn is_same_as(&self, other: &Self) -> bool {
        let shape = |vdso: &Self| {
            let start = vdso.span().start;
            let areas = vdso.areas.iter();
            areas
                .map(|(name, range)| (name.clone(), range.start - start, range.end - start))
                .collect::<Vec<_>>()
        };
        self.code.2 == other.code.2 && shape(self) == shape(other)
    }

    /// Moves that of the agent's process. Returns false if Linux has sealed it.
    pub(crate) fn move_to(&mut self, start: u64, agent: &mut Agent) -> Result<bool> {
        let distance = start.wrapping_sub(self.span().start);
        let how = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as u64;
        for (index, (_, range)) in self.areas.iter_mut().enumerate() {
            let (length, to) = (range.end - range.start, range.start.wrapping_add(distance));
            match agent.ask(libc::SYS_mremap, &[range.start, length, length, how, to])? {
                Ok(_) => *range = to..to + length,
                Err(_) if index == 0 => return Ok(false),
                Err(error) => return Err(error.into()),
            }
        }
        self.code.0 = self.code.0.wrapping_add(distance);
        Ok(true)
    }

    /// Has each function in `code`, which is this one's, lead to that of `new`. A function may be
    /// too short for a far jump, so those lie in the spare bytes.
    pub(crate) fn forward(&self, code: &mut [u8], new: Option<&Self>) {
        let mut write =
            |at: u32, bytes: &[u8]| code[at as usize..][..bytes.len()].copy_from_slice(bytes);
        let places = self.spare.clone().step_by(FAR_JUMP_BYTES);
        for ((name, start), place) in self.functions.iter().zip(places) {
            match new.and_then(|new| Some(new.code.0 + u64::from(*new.functions.get(name)?))) {
                Some(address) => write(place, &processor::far_jump(address)),
                None => write(place, &processor::RETURN_NOT_IMPLEMENTED),
            }
            write(*start, &processor::near_jump(*start, place));
        }
    }
}

/// The functions of an ELF file, and the place of its section headers, which no loader reads.
fn functions(elf: &[u8]) -> Option<(BTreeMap<String, u32>, Range<u32>)> {
    const SECTION_BYTES: usize = 64;
    const SYMBOL_BYTES: usize = 24;
    const DYNAMIC_SYMBOLS: usize = 11;
    const FUNCTION: u8 = 2;
    // Nothing in a vDSO needs more than the low half of a word.
    let word = |at: usize| Some(u32::from_le_bytes(*elf.get(at..)?.first_chunk()?) as usize);
    let start = word(0x28)?;
    let sections = start..start + (word(0x3c)? & 0xffff) * SECTION_BYTES;
    let table =
        sections.clone().step_by(SECTION_BYTES).find(|at| word(at + 4) == Some(DYNAMIC_SYMBOLS))?;
    let names = word(start + word(table + 40)? * SECTION_BYTES + 24)?;
    // A symbol's value counts from the address that the file was linked for.
    let base = word(table + 16)?.wrapping_sub(word(table + 24)?);
    let mut found = BTreeMap::new();
    for symbol in (word(table + 24)?..).step_by(SYMBOL_BYTES).take(word(table + 32)? / SYMBOL_BYTES)
    {
        let name = std::ffi::CStr::from_bytes_until_nul(elf.get(names + word(symbol)?..)?).ok()?;
        // Each has a second name, without the prefix.
        if elf.get(symbol + 4)? & 0xf == FUNCTION && name.to_bytes().starts_with(b"__") {
            found.insert(
                name.to_str().ok()?.to_owned(),
                word(symbol + 8)?.wrapping_sub(base) as u32,
            );
        }
    }
    Some((found, sections.start as u32..sections.end as u32))
}
