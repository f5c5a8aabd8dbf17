//! Saved sessions on disk. Every call blocks.
//!
//! A save is a manifest that lists pieces by their BLAKE3 hash. The pieces come from a guest, and
//! are never interpreted here. They lie in packs, which never change once they have a name, and
//! are shared by the saves of one grant. A save takes effect when its manifest is renamed into
//! place, after all that it lists is on disk.
//!
//! ```text
//! v1/servers/             who is running, and who is stopping
//! v1/GRANT/lock           shared by saves and resumes, and exclusive while anything is collected
//! v1/GRANT/saves/NAME.save
//! v1/GRANT/packs/NUMBER-ID.pack
//! v1/GRANT/claims/NAME.claim
//! ```

mod claim;
mod collect;
mod disk;
mod draft;
mod error;
mod folder;
mod manifest;
mod name;
mod pack;
mod presence;
mod reading;
mod saves;
mod store;

pub use claim::{Claim, Holder};
pub use draft::{Draft, Room};
pub use error::{Error, Result};
pub use manifest::{Contents, Digest, LIFETIME, LastReply, Manifest, Summary};
pub use name::Name;
pub use pack::read_index;
pub use presence::{Running, Servers, Serving};
pub use reading::Reading;
pub use saves::{Listed, Saves};
pub use store::{RESERVE_BYTES, Store};
