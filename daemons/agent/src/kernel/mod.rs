//! What the agent asks of the kernel.

mod btf;
mod layout;
mod priority;
mod probes;
mod requirements;
mod shared;
mod walk;

pub(crate) use self::priority::{Priority, Scheduling};
pub(crate) use self::probes::Probes;
pub(crate) use self::requirements::check_requirements;
pub(crate) use self::shared::Copied;
pub(crate) use self::walk::{Progress, Walk};

/// The size of a page, as a power of two.
pub(crate) fn page_shift() -> u32 {
    rustix::param::page_size().ilog2()
}

/// Gives back the tens of MiB that aya frees after it has loaded an object.
pub(crate) fn trim_heap() {
    #[cfg(target_env = "gnu")]
    #[expect(unsafe_code, reason = "it is a C function")]
    // SAFETY: it takes no pointer, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}
