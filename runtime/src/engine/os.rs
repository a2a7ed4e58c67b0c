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

/// Gives back the free pages at the tops of up to `heaps` heaps that threads have left behind, and then
/// [bounds the slack](bound_heap_slack) to `slack_bytes` again. Only a `free` into such a heap shrinks it,
/// and each new thread is handed one that no other is using.
pub(super) fn shrink_idle_heaps(heaps: usize, slack_bytes: u64) {
    /// Smaller blocks do not make the allocator look at the top, and larger ones are mapped.
    const BLOCK_BYTES: usize = 256 << 10;
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: as in `bound_heap_slack`.
    unsafe {
        libc::mallopt(libc::M_TRIM_THRESHOLD, 0);
    }
    let ((freed, heard), all_freed) =
        (std::sync::mpsc::sync_channel(0), parking_lot::RwLock::new(()));
    std::thread::scope(|scope| {
        let _waiting = all_freed.write();
        for _ in 0..heaps {
            let visit = || {
                drop(std::hint::black_box(Vec::<u8>::with_capacity(BLOCK_BYTES)));
                let _ = freed.send(());
                drop(all_freed.read());
            };
            if std::thread::Builder::new().spawn_scoped(scope, visit).is_ok() {
                let _ = heard.recv();
            }
        }
    });
    bound_heap_slack(slack_bytes);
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
