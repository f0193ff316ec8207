//! What the agent needs before it tries anything.

use anyhow::{Result, ensure};
use rustix::thread::{CapabilitySet, capabilities};

/// Fails, in one sentence, if a privilege is missing.
pub(crate) fn check_requirements() -> Result<()> {
    let held = capabilities(None)?.effective;
    let is_admin = held.contains(CapabilitySet::SYS_ADMIN);
    let needs = [
        ("CAP_BPF", is_admin || held.contains(CapabilitySet::BPF)),
        ("CAP_PERFMON", is_admin || held.contains(CapabilitySet::PERFMON)),
        ("CAP_DAC_READ_SEARCH", held.contains(CapabilitySet::DAC_READ_SEARCH)),
    ];
    let missing: Vec<_> = needs.iter().filter(|(_, has)| !has).map(|&(name, _)| name).collect();
    ensure!(
        missing.is_empty(),
        "steering the page cache needs root, and this process lacks {}",
        missing.join(", ")
    );
    Ok(())
}
