//! Reading files that people or the kernel wrote, and replacing files that must never be seen half-written.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Reads at most `limit` bytes, and fails on anything longer.
pub fn read_limited(source: impl Read, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > limit {
        return Err(io::Error::new(
            io::ErrorKind::InvalidData,
            format!("it is larger than the limit of {} KiB", limit >> 10),
        ));
    }
    Ok(bytes)
}

/// Reads a regular file. A pipe in its place would block the daemon.
pub fn read(path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    let file = File::options().read(true).custom_flags(nix::fcntl::OFlag::O_NONBLOCK.bits()).open(path)?;
    if !file.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    read_limited(file, limit)
}

/// A file of sysfs or of a cgroup, without its padding.
pub fn read_value(path: &Path) -> io::Result<String> {
    let bytes = fs::read(path)?;
    Ok(String::from_utf8_lossy(&bytes).trim_matches(|c: char| c == '\0' || c.is_whitespace()).to_owned())
}

/// UTF-8, with or without a byte-order mark.
pub fn decode(bytes: &[u8]) -> io::Result<&str> {
    let text = str::from_utf8(bytes).map_err(|_| io::Error::other("it is not valid UTF-8; save it as UTF-8"))?;
    Ok(text.trim_start_matches('\u{feff}'))
}

pub fn read_text(path: &Path, limit: usize) -> io::Result<String> {
    decode(&read(path, limit)?).map(str::to_owned)
}

/// Readers see the old content or the new, also after a crash.
pub fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let temporary = path.with_extension("tmp");
    let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&temporary)?;
    file.write_all(bytes)?;
    file.sync_all()?;
    fs::rename(&temporary, path)?;
    path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_utf_8_or_refused() {
        for saved in [&b"a"[..], b"\xef\xbb\xbfa"] {
            assert_eq!(decode(saved).unwrap(), "a");
        }
        for saved in [&b"caf\xe9"[..], b"\xff\xfea\0", b"\xfe\xff\0a"] {
            assert_eq!(decode(saved).unwrap_err().to_string(), "it is not valid UTF-8; save it as UTF-8");
        }
    }
}
