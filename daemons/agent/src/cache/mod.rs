//! The agent's picture of a cgroup's page cache, and its way to the files.

mod classes;
mod filesystems;
mod pages;
mod reads;
mod residents;

pub(crate) use self::classes::{Classes, thread_name};
pub(crate) use self::filesystems::{Filesystems, has_disk, is_by_agent, is_dropped};
pub(crate) use self::pages::PageSet;
pub(crate) use self::reads::Reads;
pub(crate) use self::residents::Residents;
