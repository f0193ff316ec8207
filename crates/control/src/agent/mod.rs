//! What `downstack-agent` shares with its clients: its configuration, its control socket and its
//! view of cgroups. docs/agent.md is their reference.

mod cgroup;
mod config;
mod mounts;
mod pods;
mod protocol;
mod select;
mod settings;
mod usage;

#[doc(hidden)]
pub use self::{
    cgroup::{Cgroup, Hierarchy},
    mounts::{Mount, mounts},
    usage::{Breakdown, Gauge, Level},
};
pub use self::{
    config::{CGROUPS_MAX, Config, Rule},
    pods::Kubelet,
    protocol::{
        AskError, AutoStatus, CgroupStatus, DEFAULT_SOCKET, MESSAGE_BYTES_MAX, Memory, Request,
        Response, Standing, State, Status, Totals, ask,
    },
    select::Selector,
    settings::{ClassRule, Pattern, Settings},
};
