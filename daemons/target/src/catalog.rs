//! Turns a configuration into what is served: first a plan that changes nothing, then the opening
//! of disks, which is undone if any fails.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use downstack_chain::FileMap;
use downstack_control::target::{self as config, Config};
use downstack_control::{ConfigError, Size};
use downstack_nvme::Nqn;
use uuid::Uuid;

use crate::storage::{Backing, Disk, FileKey, MemoryDisk, Namespace, Plan};
use crate::subsystem::{Settings, Subsystem};

/// What is being served.
#[derive(Debug, Default)]
pub(crate) struct Catalog {
    pub(crate) listeners: Vec<Listener>,
    pub(crate) subsystems: BTreeMap<Nqn, Arc<Subsystem>>,
    /// Rises with each configuration.
    pub(crate) generation: u64,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Listener {
    pub(crate) config: config::Listener,
    /// With the port that it got, if it asked for 0.
    pub(crate) bound: SocketAddr,
}

impl Catalog {
    pub(crate) fn namespaces(&self) -> Vec<Arc<Namespace>> {
        self.subsystems.values().flat_map(|it| it.settings().namespaces.to_vec()).collect()
    }
}

/// One namespace of a configuration that has passed every check.
pub(crate) struct Planned<'a> {
    /// Such as `subsystem[0].namespace[1]`.
    key: String,
    subsystem: usize,
    config: &'a config::Namespace,
    bytes: u64,
    file: Option<Plan>,
    /// Its disk, if that is open already.
    disk: Option<Arc<Disk>>,
}

impl Planned<'_> {
    fn error(&self, config: &Config, why: impl Display) -> ConfigError {
        match &self.file {
            Some(plan) => config
                .error(&format!("{}.file", self.key), format!("{}: {why}", plan.path.display())),
            None => config.error(&format!("{}.memory", self.key), why),
        }
    }

    /// Its UUID and NGUID, given the identity of its disk.
    fn identifiers(&self, identity: Option<Uuid>) -> [Option<Uuid>; 2] {
        let uuid = self.config.uuid.or(identity);
        [uuid, self.config.nguid.or(uuid)]
    }

    fn known_identity(&self) -> Option<Uuid> {
        self.disk
            .as_ref()
            .map(|disk| disk.identity)
            .or(self.file.as_ref().and_then(|plan| plan.identity))
    }

    /// Refuses a change that would harm a host that is using `old`, which has the same NSID.
    fn check_against(&self, old: &Namespace) -> Result<(), String> {
        const HOW: &str = "remove the namespace in one reload and add it in the next";
        if self.disk.as_ref().is_none_or(|disk| !Arc::ptr_eq(disk, &old.disk)) {
            return Err(format!(
                "this NSID is another disk now, and hosts' writes would land on the wrong one: {HOW}"
            ));
        }
        if self.bytes < old.bytes() {
            let (from, to) = (Size(old.bytes()), Size(self.bytes));
            return Err(format!(
                "it cannot shrink from {from} to {to} under its hosts' filesystems"
            ));
        }
        if self.config.block_bytes() != u64::from(old.block_bytes) {
            return Err(format!("its block size cannot change while it is served: {HOW}"));
        }
        if self.identifiers(self.known_identity()) != [Some(old.uuid), Some(old.nguid)] {
            return Err(format!("its identifiers cannot change while it is served: {HOW}"));
        }
        Ok(())
    }
}

/// Checks `config` against the machine and against what is being served.
pub(crate) fn plan<'a>(
    config: &'a Config,
    current: &Catalog,
) -> Result<Vec<Planned<'a>>, ConfigError> {
    config.check()?;
    let open: BTreeMap<FileKey, Arc<Namespace>> = current
        .namespaces()
        .into_iter()
        .filter_map(|it| Some((it.disk.file()?.key(), it)))
        .collect();
    let mut all = Vec::new();
    for (index, subsystem) in config.subsystems.iter().enumerate() {
        let settings = current.subsystems.get(&subsystem.nqn).map(|it| it.settings());
        for (position, namespace) in subsystem.namespaces.iter().enumerate() {
            let key = format!("subsystem[{index}].namespace[{position}]");
            let old = settings
                .iter()
                .flat_map(|it| it.namespaces.iter())
                .find(|it| it.nsid == namespace.nsid());
            let plan_file = |path: &PathBuf| {
                Plan::new(path, namespace).map_err(|why| {
                    config.error(&format!("{key}.file"), format!("{}: {why}", path.display()))
                })
            };
            let file = namespace.file.as_ref().map(plan_file).transpose()?;
            let same = match &file {
                Some(plan) => plan.key.and_then(|key| open.get(&key)),
                None => old.filter(|old| old.disk.file().is_none()),
            };
            let bytes = file
                .as_ref()
                .map(|plan| plan.bytes)
                .or(namespace.memory.map(|size| size.0))
                .unwrap_or(0);
            let disk = same.map(|it| Arc::clone(&it.disk));
            let planned = Planned { key, subsystem: index, config: namespace, bytes, file, disk };
            if let Some(same) = same {
                if old.is_none() {
                    let why = "it is served under another NQN or NSID: remove it in one reload and add it in the next";
                    return Err(planned.error(config, why));
                }
                planned.check_against(same).map_err(|why| planned.error(config, why))?;
                if !namespace.read_only && same.disk.file().is_some_and(|file| !file.is_writable())
                {
                    let why = "it was opened read-only: remove the namespace in one reload and add it in the next";
                    return Err(planned.error(config, why));
                }
            }
            old.map_or(Ok(()), |old| planned.check_against(old))
                .map_err(|why| planned.error(config, why))?;
            if planned.file.is_none() && planned.disk.is_none() {
                MemoryDisk::new(bytes).map_err(|why| planned.error(config, why))?;
            }
            all.push(planned);
        }
    }
    check_distinct(config, &all)?;
    Ok(all)
}

/// No file and no identifier may appear twice, in any subsystem.
fn check_distinct(config: &Config, all: &[Planned<'_>]) -> Result<(), ConfigError> {
    let (mut files, mut identifiers) = (BTreeMap::new(), BTreeMap::new());
    for planned in all {
        if let Some(plan) = &planned.file
            && let Some((key, path)) =
                files.insert(plan.key.ok_or(&plan.path), (&planned.key, &plan.path))
        {
            return Err(planned
                .error(config, format!("it is the same file as {} in {key}", path.display())));
        }
        for (name, value) in
            ["uuid", "nguid"].into_iter().zip(planned.identifiers(planned.known_identity()))
        {
            if let Some(value) = value.filter(|value| !value.is_nil())
                && let Some(first) = identifiers.insert((name, value), &planned.key)
            {
                return Err(config.error(
                    &format!("{}.{name}", planned.key),
                    format!("{value} is also the {name} of {first}"),
                ));
            }
        }
    }
    Ok(())
}

/// Opens and sizes the disks, and returns each subsystem's settings.
pub(crate) fn open(
    config: &Config,
    mut all: Vec<Planned<'_>>,
    current: &Catalog,
    workers: usize,
) -> Result<Vec<Settings>, ConfigError> {
    // Nothing grows until everything has opened.
    let opened = all
        .iter_mut()
        .try_for_each(|it| open_disk(it, workers).map_err(|why| it.error(config, why)));
    let grow = |it: &Planned<'_>| {
        it.disk.iter().try_for_each(|disk| disk.grow(it.bytes)).map_err(|why| it.error(config, why))
    };
    if let Err(error) = opened.and_then(|()| all.iter().try_for_each(grow)) {
        let files = all.iter().filter_map(|it| it.file.as_ref().zip(it.disk.as_ref()?.file()));
        // The first error is the one to report.
        files.for_each(|(plan, opened)| drop(plan.undo(opened)));
        return Err(error);
    }
    let mut namespaces = vec![Vec::new(); config.subsystems.len()];
    for planned in &all {
        let disk = planned.disk.clone().expect("every disk has been opened");
        let [uuid, nguid] = planned.identifiers(Some(disk.identity)).map(Option::unwrap_or_default);
        namespaces[planned.subsystem].push(Arc::new(Namespace {
            nsid: planned.config.nsid(),
            block_bytes: planned.config.block_bytes() as u32,
            read_only: planned.config.read_only,
            whole: FileMap::whole(planned.bytes),
            uuid,
            nguid,
            disk,
        }));
    }
    let subsystems = config.subsystems.iter().map(|subsystem| resolve(config, subsystem, current));
    Ok(subsystems
        .zip(namespaces)
        .map(|(subsystem, namespaces)| Settings::new(subsystem, namespaces))
        .collect())
}

fn open_disk(planned: &mut Planned<'_>, workers: usize) -> io::Result<()> {
    let (backing, identity) = match (&planned.disk, &planned.file) {
        (Some(_), _) => return Ok(()),
        (None, None) => (Backing::Memory(MemoryDisk::new(planned.bytes)?), Uuid::new_v4()),
        (None, Some(plan)) => {
            let (file, identity) = plan.open()?;
            if !file.is_direct() {
                let (path, block) = (plan.path.display(), planned.config.block_bytes());
                tracing::warn!(
                    "{path} does not take O_DIRECT in blocks of {block} bytes, so it goes through the page cache"
                );
            }
            (Backing::File(file), identity)
        }
    };
    planned.disk = Some(Arc::new(Disk::new(backing, identity, workers)));
    Ok(())
}

/// `subsystem` with the defaults filled in that depend on more than itself.
fn resolve(config: &Config, subsystem: &config::Subsystem, current: &Catalog) -> config::Subsystem {
    let mut resolved = subsystem.clone();
    resolved
        .listeners
        .get_or_insert_with(|| config.listeners_or_default().iter().map(|it| it.address).collect());
    // Taking the last host off a list must shut that host out, even if it connects as root.
    let was_closed = current.subsystems.get(&subsystem.nqn).is_some_and(|old| {
        let old = &old.settings().config;
        !old.allow_any_host.unwrap_or(old.hosts.is_empty())
    });
    if was_closed && subsystem.hosts.is_empty() && subsystem.allow_any_host.is_none() {
        tracing::warn!(subsystem = %subsystem.nqn, "no host is listed any more, so none may connect; after a restart root and the target's user may, unless allow_any_host = false");
        resolved.allow_any_host = Some(false);
    }
    resolved
}
