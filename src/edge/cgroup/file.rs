//! Writing one cgroup file, and telling a cgroup that is gone from any other failure.

use std::fs::OpenOptions;
use std::io::{self, Write};
use std::path::Path;

use nix::errno::Errno;

use crate::engine::CgroupError;
use crate::engine::model::{IdKind, IdSet};
use crate::util::files::read_value;

pub fn read_list<Of: IdKind>(file: &Path) -> Result<IdSet<Of>, CgroupError> {
    let text = read_value(file).map_err(|error| classify("read", file, &error))?;
    text.parse().map_err(|error| CgroupError::Failed(format!("{}: {error}", file.display())))
}

pub fn write(file: &Path, value: &str) -> Result<(), CgroupError> {
    // The newline also makes an empty value a write.
    let line = format!("{value}\n");
    let written =
        OpenOptions::new().write(true).truncate(true).open(file).and_then(|mut f| f.write_all(line.as_bytes()));
    written.map_err(|error| classify(&format!("write \"{value}\" to"), file, &error))
}

fn classify(action: &str, file: &Path, error: &io::Error) -> CgroupError {
    let removed = error.raw_os_error() == Some(Errno::ENODEV as i32);
    // A missing file in a cgroup that exists is a controller that is not enabled.
    if removed || (error.kind() == io::ErrorKind::NotFound && file.parent().is_some_and(|dir| !dir.exists())) {
        return CgroupError::Missing;
    }
    CgroupError::Failed(format!("cannot {action} {}: {error}", file.display()))
}
