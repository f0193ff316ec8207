//! Identifiers that stay with a disk's bytes.
//!
//! Linux ignores a namespace whose UUID it already has, and removes one whose UUID changes across
//! a reconnect. So a UUID must differ between copies and machines, survive a restart and a rename,
//! and change when the file is made anew. Changing what is hashed here would take disks away from
//! running hosts.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use rustix::fs::{XattrFlags, major, minor};
use sha2::{Digest, Sha256};
use uuid::Uuid;

/// Random bytes on a file that the target gave its first size. They tell apart two lives of one
/// inode, as after `truncate -s 0`.
const ATTRIBUTE: &str = "user.downstack.id.v1";
/// Under a device's folder in sysfs, the best first.
const DEVICE_NAMES: [&str; 6] =
    ["dm/uuid", "md/uuid", "wwid", "device/wwid", "serial", "device/serial"];

/// A UUID for `parts` on this machine.
pub(crate) fn derive(parts: &[&[u8]]) -> Uuid {
    let machine = fs::read("/etc/machine-id").unwrap_or_default();
    hash(&[&[machine.trim_ascii()], parts].concat())
}

fn hash(parts: &[&[u8]]) -> Uuid {
    let mut hash = Sha256::new_with_prefix("downstack identity 1");
    for part in parts {
        hash.update((part.len() as u64).to_le_bytes());
        hash.update(part);
    }
    let digest: [u8; 32] = hash.finalize().into();
    uuid::Builder::from_custom_bytes(std::array::from_fn(|index| digest[index])).into_uuid()
}

/// Gives an empty file a new identity. Without extended attributes its inode has to do.
pub(super) fn renew(file: &File) {
    let _ = rustix::fs::fsetxattr(file, ATTRIBUTE, Uuid::new_v4().as_bytes(), XattrFlags::empty());
}

pub(super) fn of(file: &File, path: &Path) -> io::Result<Uuid> {
    let metadata = file.metadata()?;
    if metadata.file_type().is_block_device() {
        return of_device(metadata.rdev(), path);
    }
    // The device's number is left out: it can change at a reboot.
    let born = metadata.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
    let mut life = [0; 16];
    let _ = rustix::fs::fgetxattr(file, ATTRIBUTE, &mut life);
    let born = born.unwrap_or_default().as_nanos().to_le_bytes();
    Ok(derive(&[b"file", &metadata.ino().to_le_bytes(), &born, &life]))
}

fn of_device(device: u64, path: &Path) -> io::Result<Uuid> {
    let own = format!("/sys/dev/block/{}:{}", major(device), minor(device));
    let read = |folder: &str, name: &str| {
        let text = fs::read_to_string(format!("{folder}/{name}")).ok()?;
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    };
    let start = read(&own, "start");
    let whole = if start.is_some() { format!("{own}/..") } else { own };
    let behind_loop = || {
        let path = read(&whole, "loop/backing_file")?;
        let file = File::open(&path).ok()?;
        Some(format!("{} {}", of(&file, path.as_ref()).ok()?, read(&whole, "loop/offset")?))
    };
    let name = match DEVICE_NAMES.iter().find_map(|name| read(&whole, name)).or_else(behind_loop) {
        Some(name) => name.into_bytes(),
        None => std::path::absolute(path)?.into_os_string().into_encoded_bytes(),
    };
    Ok(derive(&[b"device", &name, start.unwrap_or_default().as_bytes()]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_derivation_never_changes() {
        assert_eq!(
            hash(&[b"machine", b"file"]).to_string(),
            "5e4c5f6c-eec4-8a84-9fd0-b9fca55cdc42"
        );
    }
}
