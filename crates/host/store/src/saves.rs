//! The saves of one grant. No other grant can name them, or share their pieces.

use std::cmp::Reverse;
use std::path::PathBuf;
use std::sync::Arc;

use crate::claim::{self, Claim, Holder};
use crate::collect::{Repack, Survey};
use crate::disk;
use crate::draft::{Draft, Room};
use crate::error::{At, Error, Result};
use crate::folder::Folder;
use crate::manifest::{LIFETIME, Manifest, Summary};
use crate::name::Name;
use crate::reading::Reading;

#[derive(Clone)]
pub struct Saves(pub(crate) Arc<Folder>);

pub struct Listed {
    pub name: Name,
    pub summary: Result<Summary>,
}

impl Saves {
    /// Newest first, and then those that cannot be read.
    pub fn list(&self) -> Result<Vec<Listed>> {
        let read = |name| Listed { summary: self.0.summary(&name), name };
        let mut all: Vec<_> = self.0.names()?.into_iter().map(read).collect();
        all.retain(|Listed { name, summary }| match summary {
            Ok(summary) if name.is_automatic() => {
                summary.time().elapsed().unwrap_or_default() <= LIFETIME
            }
            summary => !matches!(summary, Err(Error::NotFound)),
        });
        all.sort_by_key(|save| Reverse(save.summary.as_ref().ok().map(|summary| summary.saved_at)));
        Ok(all)
    }

    /// Needs none of its pieces, so it works for a save that cannot be resumed.
    pub fn manifest(&self, name: &Name) -> Result<Manifest> {
        self.0.manifest(name)
    }

    pub fn summary(&self, name: &Name) -> Result<Summary> {
        self.0.summary(name)
    }

    /// A file that exists for exactly as long as the save does.
    pub fn path(&self, name: &Name) -> PathBuf {
        self.0.manifest_path(name)
    }

    pub fn begin(&self, room: Room) -> Result<Draft> {
        Draft::new(self.0.clone(), room)
    }

    pub fn open(&self, name: &Name) -> Result<Reading> {
        Reading::new(&self.0, name)
    }

    /// Its pieces stay until they are collected.
    pub fn delete(&self, name: &Name) -> Result<()> {
        let path = self.path(name);
        if !disk::remove(&path).at(&path)? {
            return Err(Error::NotFound);
        }
        disk::sync(&self.0.saves).at(&self.0.saves)
    }

    /// Removes every piece that no save needs. False if a save or a resume was in the way.
    pub fn collect(&self) -> Result<bool> {
        Survey::new(self.0.clone())?.collect(&[], Repack::IfAnyIsUnused)
    }

    /// Gives the present holder if there is one.
    pub fn claim(
        &self,
        name: &Name,
        holder: &Holder,
    ) -> Result<std::result::Result<Claim, Holder>> {
        claim::take(&self.0.claims, name, holder)
    }
}
