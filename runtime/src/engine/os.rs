//! The calls into the C library that no safe crate offers.
#![allow(unsafe_code)]

/// What the kernel has counted so far.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Usage {
    /// Page faults of this thread, or of the process where threads are not told apart.
    pub faults: u64,
    /// The process's peak resident memory.
    pub peak_bytes: u64,
}

pub(super) fn usage() -> Usage {
    #[cfg(target_os = "linux")]
    let (who, peak_unit) = (libc::RUSAGE_THREAD, 1024);
    #[cfg(not(target_os = "linux"))]
    let (who, peak_unit) = (libc::RUSAGE_SELF, 1);
    // SAFETY: `rusage` is plain integers, so zeroes are a valid one, and `getrusage` only writes it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(who, &mut usage);
        usage
    };
    Usage { faults: usage.ru_minflt as u64, peak_bytes: usage.ru_maxrss as u64 * peak_unit }
}

pub(super) fn page_bytes() -> u64 {
    // SAFETY: `sysconf` only reads a setting.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as u64 }
}

/// Asks the C allocator to give its free pages back to the kernel.
pub(super) fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` takes the allocator's own locks, and frees only pages that are unused.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Has the C allocator give back at once any block of more than about `bytes` that is freed. Left to
/// itself it comes to keep up to 64 MiB at the top of each thread's heap, which no trim reaches.
pub(super) fn bound_heap_slack(bytes: u64) {
    let _bytes = bytes.clamp(1 << 20, 32 << 20) as libc::c_int;
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes the allocator's lock, and these two settings change only when it maps
    // and unmaps memory.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, _bytes);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 2 * _bytes);
    }
}

/// Ends the process at once, whatever its other threads are in the middle of.
pub(super) fn exit() -> ! {
    // SAFETY: `_exit` runs none of the process's code.
    unsafe { libc::_exit(0) }
}

/// Makes the standard stream with this number a copy of `file`.
pub(super) fn redirect(stream: libc::c_int, file: impl std::os::fd::AsFd) -> std::io::Result<()> {
    use std::os::fd::AsRawFd;
    // SAFETY: no Rust value owns a standard stream's descriptor, and it stays open.
    let done = unsafe { libc::dup2(file.as_fd().as_raw_fd(), stream) };
    if done < 0 { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}
