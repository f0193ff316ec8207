//! The database's OPTIONS file. A handle reveals neither a merge operator nor a TTL wrapper, and
//! old tables say nothing of one that was added later, so only this can.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use downstack_text::quoted;

const FILE_BYTES_MAX: u64 = 64 << 20;
/// RocksDB replaces the file whenever an option is set.
const ATTEMPTS_MAX: usize = 4;
const ATTEMPT_INTERVAL: Duration = Duration::from_millis(20);
const UNFINISHED: &str = ".dbtmp";
/// What is in the way of a column family that the file does not have.
pub(crate) const UNLISTED: &str = "CFOptions";
pub(crate) const BYTEWISE: &str = "leveldb.BytewiseComparator";
/// From this release a cache-only read reports a table that is not open as a miss.
const BOUNDED_FILES_SINCE: (u32, u32) = (9, 1);

type Section = HashMap<String, String>;

/// The parts of the file that matter here.
#[derive(Debug, Default)]
pub(crate) struct OptionsFile {
    /// The sections `Version` and `DBOptions`.
    database: Section,
    families: Vec<(String, Section)>,
}

impl OptionsFile {
    /// Reads the newest in `folder`.
    pub(crate) fn read(folder: &Path) -> Result<Self, String> {
        let mut attempts = 1;
        loop {
            match newest(folder) {
                Ok(Some(text)) => return Self::parse(&text),
                Ok(None) => return Err("the folder has no OPTIONS file of RocksDB's".into()),
                Err(error)
                    if error.kind() == io::ErrorKind::NotFound && attempts < ATTEMPTS_MAX =>
                {
                    attempts += 1;
                    std::thread::sleep(ATTEMPT_INTERVAL);
                }
                Err(error) => return Err(format!("the OPTIONS file cannot be read: {error}")),
            }
        }
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (mut file, mut section) = (Self::default(), "");
        for (line, number) in text.trim_start_matches('\u{feff}').lines().map(str::trim).zip(1..) {
            let title = line.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
            if let Some(title) = title {
                let (kind, name) = title.split_once(' ').unwrap_or((title, ""));
                let name = name.strip_prefix('"').and_then(|it| it.strip_suffix('"'));
                file.families.extend(
                    (kind == "CFOptions")
                        .then(|| (unescape(name.unwrap_or_default()), Section::new())),
                );
                section = kind;
            } else if !line.is_empty() && !line.starts_with('#') {
                let (name, value) = line
                    .split_once('=')
                    .ok_or(format!("line {number} of the OPTIONS file is not an option"))?;
                let options = match (section, file.families.last_mut()) {
                    ("Version" | "DBOptions", _) => &mut file.database,
                    ("CFOptions", Some((_, options))) => options,
                    _ => continue,
                };
                options.insert(name.trim().into(), value.trim().into());
            }
        }
        match file.families.is_empty() {
            true => Err("the OPTIONS file has no column family".into()),
            false => Ok(file),
        }
    }

    pub(crate) fn families(&self) -> impl Iterator<Item = &str> {
        self.families.iter().map(|(name, _)| name.as_str())
    }

    /// The release that wrote it.
    pub(crate) fn release(&self) -> Option<&str> {
        self.database.get("rocksdb_version").map(String::as_str)
    }

    /// One column family that updates in place takes snapshots away from them all.
    pub(crate) fn has_snapshots(&self) -> bool {
        let in_place =
            |own: &Section| own.get("inplace_update_support").is_some_and(|it| it != "false");
        !self.families.iter().any(|(_, own)| in_place(own))
    }

    pub(crate) fn reads_directly(&self) -> bool {
        self.database.get("use_direct_reads").is_some_and(|value| value == "true")
    }

    /// Each option that rules pushdown out for `family`, and why. One that is missing, and that
    /// every release writes, counts too.
    pub(crate) fn obstacles(&self, family: &str) -> Vec<(&'static str, String)> {
        let Some((_, own)) = self.families.iter().find(|(name, _)| name == family) else {
            let name = quoted(family.as_bytes());
            return vec![(UNLISTED, format!("the OPTIONS file has no column family {name}"))];
        };
        let mut numbers = self.release().unwrap_or_default().split('.').map(|it| it.parse().ok());
        let release = numbers.next().flatten().zip(numbers.next().flatten());
        let allows_bounded_files = release.is_some_and(|it| it >= BOUNDED_FILES_SINCE);
        let is_no_wrapper = |name: &str| !name.contains("Ttl") && !name.contains("BlobIndex");
        const WRAPPER: &str = "a TTL or BlobDB wrapper changes what is stored";

        let mut found = Vec::new();
        let mut demand =
            |name: &'static str, absent, is_fine: &dyn Fn(&str) -> bool, why: &str| match own
                .get(name)
                .or(self.database.get(name))
                .map(String::as_str)
                .or(absent)
            {
                Some(value) if is_fine(value) => {}
                Some(value) => {
                    found.push((name, format!("{name} is {}: {why}", quoted(value.as_bytes()))));
                }
                None => found.push((name, format!("the OPTIONS file does not give {name}"))),
            };
        demand("comparator", None, &|it| it == BYTEWISE, "only the bytewise order is implemented");
        demand(
            "merge_operator",
            None,
            &|it| it == "nullptr",
            "a memtable may hold part of a value",
        );
        demand(
            "table_factory",
            None,
            &|it| it == "BlockBasedTable",
            "its tables are not block-based",
        );
        demand("compaction_filter", None, &is_no_wrapper, WRAPPER);
        demand("compaction_filter_factory", None, &is_no_wrapper, WRAPPER);
        let (off, is_off) = (Some("false"), |value: &str| value == "false");
        demand("unordered_write", off, &is_off, "writes become visible out of order");
        demand("enable_blob_direct_write", off, &is_off, "a memtable may refer to a blob");
        demand(
            "max_open_files",
            None,
            &|it| it == "-1" || allows_bounded_files,
            "before RocksDB 9.1 it must be -1",
        );
        found
    }
}

fn newest(folder: &Path) -> io::Result<Option<String>> {
    let mut newest = None;
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        let number = name.strip_prefix("OPTIONS-").map(|rest| rest.trim_end_matches(UNFINISHED));
        newest =
            newest.max(number.and_then(|it| it.parse::<u64>().ok()).map(|number| (number, name)));
    }
    let Some((_, name)) = newest else { return Ok(None) };
    // Old releases open a database all the same, and leave the file of an earlier run in place.
    if name.ends_with(UNFINISHED) {
        return Err(io::Error::new(
            io::ErrorKind::NotFound,
            format!("RocksDB has not finished writing {name}"),
        ));
    }
    let path = folder.join(name);
    let about = fs::metadata(&path)?;
    if !about.is_file() || about.len() > FILE_BYTES_MAX {
        return Err(io::Error::other(format!(
            "it is not a file of at most {FILE_BYTES_MAX} bytes"
        )));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(FILE_BYTES_MAX).read_to_end(&mut bytes)?;
    Ok(Some(String::from_utf8_lossy(&bytes).into_owned()))
}

/// A backslash protects the next character, and `\n` and `\r` are line ends.
fn unescape(name: &str) -> String {
    let mut characters = name.chars();
    let next = || match characters.next()? {
        '\\' => characters.next().map(|escaped| match escaped {
            'n' => '\n',
            'r' => '\r',
            other => other,
        }),
        other => Some(other),
    };
    std::iter::from_fn(next).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAIN: &str = "# note\n[Version]\n rocksdb_version=7.8.3\n[DBOptions]\n max_open_files=-1\n\
        [CFOptions \"a\\#\" b\"]\n comparator=leveldb.BytewiseComparator\n merge_operator=nullptr\n\
        table_factory=BlockBasedTable\n compaction_filter=nullptr\n compaction_filter_factory=Mine\n";

    fn in_the_way(changes: &[(&str, &str)]) -> Vec<&'static str> {
        let text = changes.iter().fold(PLAIN.to_owned(), |text, (old, new)| text.replace(old, new));
        OptionsFile::parse(&text).unwrap().obstacles("a#\" b").iter().map(|it| it.0).collect()
    }

    #[test]
    fn each_option_that_is_in_the_way_is_named() {
        assert_eq!(in_the_way(&[("\n", "\r\n")]), [""; 0]);
        assert_eq!(in_the_way(&[("Comparator", "Comparator.u64ts")]), ["comparator"]);
        assert_eq!(in_the_way(&[("merge_operator=nullptr", "")]), ["merge_operator"]);
        assert_eq!(
            in_the_way(&[("Mine", "TtlCompactionFilterFactory")]),
            ["compaction_filter_factory"]
        );
        assert_eq!(in_the_way(&[("=-1", "=20")]), ["max_open_files"]);
        assert_eq!(in_the_way(&[("=-1", "=20"), ("7.8.3", "10.0.1")]), [""; 0]);
        assert_eq!(in_the_way(&[("=-1", "=-1\nunordered_write=true")]), ["unordered_write"]);
        assert_eq!(in_the_way(&[("\" b", "")]), ["CFOptions"]);
    }
}
