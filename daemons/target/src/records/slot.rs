//! The record of the disk that hosts find under one NSID of one subsystem at one port. With it the
//! target knows when a host that reconnects may be holding writes for another disk.

use std::io;
use std::net::IpAddr;

use downstack_nvme::Nqn;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use super::Records;
use crate::storage::{Audience, HostPath, Namespace, identity};

/// A place where hosts find a namespace.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot<'a> {
    pub(crate) nqn: &'a Nqn,
    pub(crate) nsid: u32,
    pub(crate) port: u16,
    /// Whether the kernel chose the port. No host of an earlier run is then looking for it.
    pub(crate) is_ephemeral: bool,
    /// The address that hosts connect to, if that is not ours.
    pub(crate) advertised: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct SlotRecord {
    /// These three are for whoever reads the record.
    nqn: String,
    nsid: u32,
    port: u16,
    /// All zeros once the disk has lost data, so that whatever comes next counts as another disk.
    uuid: Uuid,
    block_bytes: u32,
    /// Names the last change of disks, if there has been one.
    change: Option<Uuid>,
    /// The hosts that have seen that change.
    hosts: Vec<HostPath>,
}

impl Slot<'_> {
    fn name(&self) -> String {
        let parts =
            [self.nqn.as_str().as_bytes(), &self.nsid.to_le_bytes(), &self.port.to_le_bytes()];
        format!("nsid-{}.json", identity::hash(&parts).simple())
    }
}

impl Records {
    /// Records that `namespace` is about to be served at `slot`. If the slot has ever had another
    /// disk, returns the hosts that know of this one.
    pub(crate) fn note_namespace(
        &self,
        slot: Slot<'_>,
        namespace: &Namespace,
    ) -> io::Result<Option<Audience>> {
        let name = slot.name();
        let mut own_slots = self.own_slots.lock();
        let is_stale = slot.is_ephemeral && !own_slots.contains(&name);
        let earlier = if is_stale { None } else { self.read::<SlotRecord>(&name)? };
        let (uuid, block_bytes) = (namespace.uuid, namespace.block_bytes);
        let record = match earlier {
            Some(same) if (same.uuid, same.block_bytes) == (uuid, block_bytes) => same,
            other => {
                let record = SlotRecord {
                    nqn: slot.nqn.to_string(),
                    nsid: slot.nsid,
                    port: slot.port,
                    uuid,
                    block_bytes,
                    change: other.map(|_| Uuid::new_v4()),
                    hosts: Vec::new(),
                };
                self.write(&name, &record)?;
                if record.change.is_some() {
                    tracing::info!(
                        subsystem = %slot.nqn,
                        nsid = slot.nsid,
                        "this NSID had another disk before; hosts that knew that one will lose it"
                    );
                }
                record
            }
        };
        own_slots.insert(name.clone());
        Ok(record.change.map(|id| Audience::new(id, name, slot.advertised, record.hosts)))
    }

    /// Records that the disk at `slot` has lost data, so that no host may resume on it.
    pub(crate) fn spoil(&self, slot: Slot<'_>) -> io::Result<()> {
        let name = slot.name();
        let _changing = self.own_slots.lock();
        match self.read::<SlotRecord>(&name)? {
            Some(record) if !record.uuid.is_nil() => {
                self.write(&name, &SlotRecord { uuid: Uuid::nil(), ..record })
            }
            _ => Ok(()),
        }
    }

    /// Records the hosts of `audience`, unless its slot has another disk by now.
    pub(crate) fn note_audience(&self, audience: &Audience) -> io::Result<()> {
        let _changing = self.own_slots.lock();
        match self.read::<SlotRecord>(&audience.record)? {
            Some(record) if record.change == Some(audience.id) => {
                self.write(&audience.record, &SlotRecord { hosts: audience.hosts(), ..record })
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_of_version_1_is_found_and_read() {
        let nqn = "nqn.2026-12.com.example:disks".parse().unwrap();
        let slot = Slot { nqn: &nqn, nsid: 1, port: 4420, is_ephemeral: false, advertised: None };
        assert_eq!(slot.name(), "nsid-ae1b2e93e79287f49aeac8b0aa07cc0c.json");
        let text = include_str!("../../fixtures/nsid-1.json");
        let record: SlotRecord = super::super::parse(text).unwrap();
        assert_eq!((record.port, record.change.is_some(), record.hosts.len()), (4420, true, 1));
    }
}
