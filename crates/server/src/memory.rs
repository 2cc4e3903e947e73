//! Keeps an idle server small. glibc holds on to what a large sweep has freed, unless it is told not to.
#![cfg_attr(target_env = "gnu", expect(unsafe_code))]

/// Left alone, these limits grow with the largest block that was ever freed, in each thread's heap.
pub fn keep_little_in_reserve() {
    #[cfg(target_env = "gnu")]
    for limit in [nix::libc::M_MMAP_THRESHOLD, nix::libc::M_TRIM_THRESHOLD] {
        // SAFETY: it takes integers, and may be called from any thread.
        unsafe { nix::libc::mallopt(limit, 1 << 20) };
    }
}

pub fn give_back() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes an integer, and may be called from any thread.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}
