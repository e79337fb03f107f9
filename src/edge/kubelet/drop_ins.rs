//! The files of a `--config-dir`, in the order in which kubelet applies them.

use std::path::{Path, PathBuf};
use std::{fs, io};

#[derive(Default)]
pub struct Listing {
    pub drop_ins: Vec<PathBuf>,
    /// The files that kubelet passes over.
    pub ignored: Vec<PathBuf>,
}

pub fn is_drop_in(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "conf")
}

/// Sorted by name, with a subfolder's files in the subfolder's place. Links to folders are not followed.
pub fn list(dir: &Path) -> io::Result<Listing> {
    let mut entries = fs::read_dir(dir)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut listing = Listing::default();
    for entry in entries {
        let path = entry.path();
        if entry.file_type()?.is_dir() {
            let below = list(&path)?;
            listing.drop_ins.extend(below.drop_ins);
            listing.ignored.extend(below.ignored);
        } else if is_drop_in(&path) {
            listing.drop_ins.push(path);
        } else {
            listing.ignored.push(path);
        }
    }
    Ok(listing)
}
