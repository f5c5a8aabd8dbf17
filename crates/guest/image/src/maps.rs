//! What `/proc` says of a process's memory. The `procfs` crate reads no path that is not UTF-8.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use crate::pieces::cut;
use crate::processor::PAGE;

pub(crate) struct Mapping {
    pub range: Range<u64>,
    pub protection: u32,
    pub is_shared: bool,
    pub offset: u64,
    pub inode: u64,
    /// Or a name in brackets, or nothing.
    pub path: PathBuf,
    /// The bytes that are in memory or in swap.
    pub used: u64,
    flags: String,
}

/// Runs of pages.
#[derive(Default)]
pub(crate) struct Pages {
    /// Those that are not just zeros, or the file's, for want of a write.
    pub written: Vec<Range<u64>>,
    pub guards: Vec<Range<u64>>,
    /// Before Linux 6.15, a guard page looks like one in swap.
    pub may_hide_guards: bool,
}

impl Mapping {
    pub(crate) fn all(pid: i32) -> io::Result<Vec<Self>> {
        let mut all: Vec<Self> = Vec::new();
        let text = fs::read(format!("/proc/{pid}/smaps"))?;
        // Only a mapping's first line starts with a digit or a small letter.
        for line in text.split(|byte| *byte == b'\n') {
            match (line, all.last_mut()) {
                ([b'0'..=b'9' | b'a'..=b'f', ..], _) => {
                    all.push(Self::parse(line).ok_or(io::ErrorKind::InvalidData)?);
                }
                (
                    [b'R', b's', b's', b':', size @ ..] | [b'S', b'w', b'a', b'p', b':', size @ ..],
                    Some(last),
                ) => {
                    let size =
                        size.strip_suffix(b"kB").and_then(|size| number(size.trim_ascii(), 10));
                    last.used += size.ok_or(io::ErrorKind::InvalidData)? << 10;
                }
                ([b'V', b'm', b'F', ..], Some(last)) => {
                    last.flags = String::from_utf8_lossy(line).into()
                }
                _ => {}
            }
        }
        Ok(all)
    }

    pub(crate) fn has(&self, flag: &str) -> bool {
        self.flags.split(' ').any(|each| each == flag)
    }

    pub(crate) fn is_named(&self, start: &str) -> bool {
        self.path.as_os_str().as_bytes().starts_with(start.as_bytes())
    }

    pub(crate) fn is_vdso(&self) -> bool {
        self.is_named("[vdso") || self.is_named("[vvar")
    }

    pub(crate) fn length(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Where there is no `page_map`, as under gVisor, any page may have been written.
    pub(crate) fn pages(&self, page_map: Option<&File>) -> io::Result<Pages> {
        const PRESENT: u64 = 1 << 63;
        const SWAPPED: u64 = 1 << 62;
        const OF_A_FILE: u64 = 1 << 61;
        const GUARD: u64 = 1 << 58;
        let mut pages = Pages::default();
        if self.used == 0 && !self.has("gu") {
            return Ok(pages);
        }
        let Some(page_map) = page_map else {
            return Ok(Pages { written: vec![self.range.clone()], may_hide_guards: true, ..pages });
        };
        for part in cut(&self.range, 32 << 20) {
            let mut entries = vec![0; ((part.end - part.start) / PAGE * 8) as usize];
            page_map.read_exact_at(&mut entries, part.start / PAGE * 8)?;
            let mut address = part.start;
            for entry in entries.as_chunks().0 {
                let entry = u64::from_ne_bytes(*entry);
                if entry & GUARD != 0 {
                    add_page(&mut pages.guards, address);
                } else if entry & (PRESENT | SWAPPED) != 0 && entry & OF_A_FILE == 0 {
                    pages.may_hide_guards |= entry & SWAPPED != 0;
                    add_page(&mut pages.written, address);
                }
                address += PAGE;
            }
        }
        Ok(pages)
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let mut fields = line.splitn(6, |byte| *byte == b' ');
        let mut ends = fields.next()?.split(|byte| *byte == b'-').map(|end| number(end, 16));
        let [read, write, execute, sharing] = *fields.next()? else { return None };
        let bit = |letter: u8, bit: i32| if letter == b'-' { 0 } else { bit as u32 };
        Some(Self {
            range: ends.next()??..ends.next()??,
            protection: bit(read, libc::PROT_READ)
                | bit(write, libc::PROT_WRITE)
                | bit(execute, libc::PROT_EXEC),
            is_shared: sharing == b's',
            offset: number(fields.next()?, 16)?,
            inode: number(fields.nth(1)?, 10)?,
            path: OsStr::from_bytes(fields.next().unwrap_or_default().trim_ascii_start()).into(),
            used: 0,
            flags: String::new(),
        })
    }
}

/// Pages must come in rising order.
pub(crate) fn add_page(runs: &mut Vec<Range<u64>>, address: u64) {
    match runs.last_mut() {
        Some(last) if last.end == address => last.end += PAGE,
        _ => runs.push(address..address + PAGE),
    }
}

fn number(digits: &[u8], radix: u32) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(digits).ok()?, radix).ok()
}
