//! What the agent asks of the kernel.

mod layout;
mod priority;
mod probes;
mod requirements;
mod walk;

pub(crate) use self::priority::Priority;
pub(crate) use self::probes::Probes;
pub(crate) use self::requirements::check_requirements;
pub(crate) use self::walk::{Progress, Walk};

/// The size of a page, as a power of two.
pub(crate) fn page_shift() -> u32 {
    rustix::param::page_size().ilog2()
}
