//! The usual names of columns, in lower case and without punctuation.

use downstack_text::Record;

pub(super) const OBJECTS: &[&str] = &[
    "id",
    "objid",
    "objectid",
    "obj",
    "object",
    "key",
    "anonymizedkey",
    "cachekey",
    "keyid",
    "item",
    "itemid",
    "url",
    "uri",
];
/// Ids that count within a file or a disk.
pub(super) const PAGES: &[&str] = &[
    "page",
    "pageid",
    "pageno",
    "pagenum",
    "pagenumber",
    "block",
    "blockid",
    "blockno",
    "blocknum",
    "blocknumber",
];
pub(super) const SECTORS: &[&str] = &["lbn", "lba", "sector"];
pub(super) const OFFSETS: &[&str] = &["offset", "byteoffset", "offsetbytes"];
pub(super) const SIZES: &[&str] =
    &["size", "sizebytes", "bytes", "length", "len", "objsize", "objectsize", "iosize"];
pub(super) const VOLUMES: &[&str] = &[
    "host",
    "hostid",
    "hostname",
    "disk",
    "diskid",
    "diskname",
    "diskno",
    "disknum",
    "disknumber",
    "dev",
    "devid",
    "devname",
    "device",
    "deviceid",
    "devicename",
    "drive",
    "vol",
    "volid",
    "volname",
    "volume",
    "volumeid",
    "volumename",
    "lun",
    "asu",
    "file",
    "fileid",
    "filename",
    "fileno",
    "filepath",
    "path",
    "pathname",
    "ino",
    "inode",
    "inodenumber",
];
pub(super) const OPS: &[&str] = &["op", "opcode", "operation", "type", "iotype", "rw"];
pub(super) const CLASSES: &[&str] = &["class"];
pub(super) const TIMES: &[&str] = &["time", "timestamp", "seconds", "clocktime"];

pub(super) const IDS: &[&[&str]] = &[OBJECTS, PAGES];
pub(super) const ADDRESSES: &[&[&str]] = &[SECTORS, OFFSETS];
/// The columns that can say what a row uses.
pub(super) const TARGETS: &[&[&str]] = &[OBJECTS, PAGES, SECTORS, OFFSETS];

pub(super) fn plain(name: &[u8]) -> String {
    let letters = name.iter().filter(|it| it.is_ascii_alphanumeric() || !it.is_ascii());
    letters.map(|it| char::from(it.to_ascii_lowercase())).collect()
}

/// The columns of `header` whose names are in any of `lists`.
pub(super) fn called(header: &Record, lists: &[&[&str]]) -> Vec<usize> {
    let is_listed = |name: String| lists.iter().any(|names| names.contains(&name.as_str()));
    (0..header.filled_len()).filter(|&at| is_listed(plain(header.field(at)))).collect()
}

/// Whether a row has a usual name for a column of ids or addresses.
pub(super) fn is_named(row: &Record) -> bool {
    !called(row, TARGETS).is_empty()
}
