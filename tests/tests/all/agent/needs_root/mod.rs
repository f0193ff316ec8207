//! Real cgroups, by counts. These run on the host, and again in the guest.

mod files;
mod gains;
mod harm;
mod pods;
mod record;
mod run;
mod service;

const PAGES_PER_MIB: u64 = 256;

/// A rule for the cgroup with this name, with any more keys.
fn rule(name: &str, policy: &str, rest: &str) -> String {
    format!("[[cgroup]]\npath = 'TOP/{name}'\npolicy = '{policy}'\n{rest}\n")
}
