//! Giving back memory that a long-lived process needed only once, but not while the runtime waits.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, Ordering};

use nix::libc;

/// Unmaps the program's code, the first time it is called, so that only what runs from then on is
/// resident. Starting and registering touch megabytes of it, since the kernel maps 64 KiB at a time.
pub fn release_start_up_code() {
    static RELEASED: AtomicBool = AtomicBool::new(false);
    if RELEASED.swap(true, Ordering::Relaxed) {
        return;
    }
    let here = release_start_up_code as fn() as usize;
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let range = |line: &str| {
        let (start, end) = line.split_once(" r-xp ")?.0.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    if let Some(code) =
        maps.lines().filter(|line| line.contains('/')).filter_map(range).find(|range| range.contains(&here))
    {
        // SAFETY: the mapping is read-only and backed by a file, so its pages come back unchanged when touched.
        unsafe { libc::madvise(code.start as *mut libc::c_void, code.len(), libc::MADV_DONTNEED) };
    }
}

/// Leaves it to `release_free_heap`. By itself the C library gives a large buffer back as soon as it is
/// freed, and the next one costs a page fault for every 4 KiB.
pub fn keep_free_heap() {
    #[cfg(target_env = "gnu")]
    for threshold in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: it takes no pointer and is thread-safe.
        unsafe { libc::mallopt(threshold, 8 << 20) };
    }
}

/// A Synchronize or a status of a full node passes through buffers several times the ledger's size.
pub fn release_free_heap() {
    // SAFETY: it takes no pointer and is thread-safe.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
