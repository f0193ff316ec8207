//! Works out what a text's columns hold, from its format, the options and its header.

use downstack_text::{Column, Record, quoted};

use super::{Format, ReadOptions, SECTOR_BYTES};

// The usual names of columns, in lower case and without punctuation.
const IDS: &[&str] = &[
    "id",
    "objid",
    "objectid",
    "obj",
    "object",
    "key",
    "anonymizedkey",
    "cachekey",
    "keyid",
    "page",
    "pageid",
    "pageno",
    "pagenumber",
    "block",
    "blockid",
    "item",
    "itemid",
    "url",
    "uri",
];
const SECTORS: &[&str] = &["lbn", "lba", "sector"];
const OFFSETS: &[&str] = &["offset", "byteoffset"];
const SIZES: &[&str] = &["size", "bytes", "length", "len", "objsize", "objectsize", "iosize"];
const VOLUMES: &[&str] = &[
    "host",
    "hostname",
    "disk",
    "disknumber",
    "diskid",
    "device",
    "deviceid",
    "dev",
    "volume",
    "volumeid",
    "lun",
    "asu",
    "file",
    "fileid",
    "filename",
    "path",
    "inode",
];
const OPS: &[&str] = &["op", "opcode", "operation", "type", "iotype", "rw"];
const CLASSES: &[&str] = &["class"];
const TIMES: &[&str] = &["time", "timestamp", "seconds", "clocktime"];

/// What names a row's pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target {
    Id(usize),
    /// From the second column to the sixth from last, since a key can hold the delimiter.
    TwitterKey,
    /// The first block and how many.
    Run,
    Block {
        offset: usize,
        unit: u64,
    },
}

/// Which column holds what.
#[derive(Clone, Debug)]
pub(super) struct Roles {
    pub(super) target: Target,
    pub(super) size: Option<usize>,
    pub(super) volumes: Vec<usize>,
    pub(super) op: Option<usize>,
    pub(super) class: Option<usize>,
    pub(super) seconds: Option<usize>,
}

fn plain(name: &[u8]) -> String {
    let letters = name.iter().filter(|it| it.is_ascii_alphanumeric() || !it.is_ascii());
    letters.map(|it| char::from(it.to_ascii_lowercase())).collect()
}

/// Whether a row has a usual name for a column of ids or addresses.
pub(super) fn is_named(row: &Record) -> bool {
    let is_usual = |name: String| [IDS, SECTORS, OFFSETS].concat().contains(&name.as_str());
    row.fields().map(plain).any(is_usual)
}

struct Header<'a> {
    row: Option<&'a Record>,
    width: usize,
}

impl Header<'_> {
    fn all(&self, names: &[&str]) -> Vec<usize> {
        let fields = self.row.into_iter().flat_map(Record::fields).enumerate();
        fields
            .filter(|(_, field)| names.contains(&plain(field).as_str()))
            .map(|(at, _)| at)
            .collect()
    }

    fn chosen(&self, column: &Column) -> Result<usize, String> {
        match column {
            Column::Number(number) if (1..=self.width).contains(number) => Ok(number - 1),
            Column::Number(number) => {
                Err(format!("there is no column {number}: they run from 1 to {}", self.width))
            }
            Column::Name(name) => match self.all(&[&plain(name.as_bytes())])[..] {
                [only] => Ok(only),
                [] => Err(format!("no column is called {}", quoted(name.as_bytes()))),
                _ => Err(format!(
                    "several columns are called {}; give a number",
                    quoted(name.as_bytes())
                )),
            },
        }
    }

    /// The column that was chosen, or else the only one with a usual name.
    fn find(&self, column: &Option<Column>, names: &[&str]) -> Result<Option<usize>, String> {
        match (column, &self.all(names)[..]) {
            (Some(column), _) => self.chosen(column).map(Some),
            (None, &[only]) => Ok(Some(only)),
            (None, _) => Ok(None),
        }
    }

    fn target(&self, options: &ReadOptions, has_size: bool) -> Result<Target, String> {
        let block = |offset: usize| {
            let usual = [(SECTORS, SECTOR_BYTES), (OFFSETS, 1)]
                .into_iter()
                .find(|(names, _)| self.all(names).contains(&offset));
            let unit = options.offset_unit.or(usual.map(|(_, unit)| unit));
            let unit = unit.ok_or(
                "say what the addresses count with --offset-unit: 1 for bytes, 512 for sectors",
            )?;
            match has_size || !options.split {
                true => Ok(Target::Block { offset, unit }),
                false => Err(
                    "block I/O needs --size-column; or take the addresses as ids with --no-split"
                        .into(),
                ),
            }
        };
        let (ids, addresses) = (self.all(IDS), self.all(&[SECTORS, OFFSETS].concat()));
        match (&options.id_column, &options.offset_column, &ids[..], &addresses[..]) {
            (Some(_), Some(_), ..) => {
                Err("give --id-column or --offset-column, and not both".into())
            }
            (Some(id), ..) => self.chosen(id).map(Target::Id),
            (_, Some(offset), ..) => block(self.chosen(offset)?),
            _ if self.width == 1 => Ok(Target::Id(0)),
            (.., &[id], []) => Ok(Target::Id(id)),
            (.., [], &[offset]) => block(offset),
            _ => Err(format!(
                "there are {} columns; choose one with --id-column, or for block I/O give --offset-column and --size-column (with --format txt, the whole line is the id)",
                self.width
            )),
        }
    }
}

pub(super) fn roles(
    format: Format,
    row: Option<&Record>,
    width: usize,
    options: &ReadOptions,
) -> Result<Roles, String> {
    let only = |target| Roles {
        target,
        size: None,
        volumes: Vec::new(),
        op: None,
        class: None,
        seconds: None,
    };
    if format != Format::Csv && options.columns().next().is_some() {
        return Err(format!("the columns of {format} are fixed; to choose them, use --format csv"));
    }
    let roles = match format {
        Format::Csv => csv_roles(&Header { row, width }, options)?,
        Format::Arc => only(Target::Run),
        Format::Twitter => {
            Roles { op: Some(5), seconds: Some(0), size: Some(3), ..only(Target::TwitterKey) }
        }
        Format::Msr => Roles {
            size: Some(5),
            volumes: vec![1, 2],
            op: Some(3),
            ..only(Target::Block { offset: 4, unit: 1 })
        },
        _ => only(Target::Id(0)),
    };
    match roles.op {
        None if options.reads_only => {
            Err("--reads-only needs a column that tells reads from writes; give --op-column".into())
        }
        _ => Ok(Roles { op: roles.op.filter(|_| options.reads_only), ..roles }),
    }
}

fn csv_roles(header: &Header<'_>, options: &ReadOptions) -> Result<Roles, String> {
    let size = header.find(&options.size_column, SIZES)?;
    let target = header.target(options, size.is_some())?;
    let mut volumes =
        options.volume_columns.iter().map(|it| header.chosen(it)).collect::<Result<Vec<_>, _>>()?;
    // An address means nothing without its disk, nor a page's number without its file.
    let is_relative = match target {
        Target::Id(id) => {
            options.id_column.is_none()
                && header.all(&["page", "pageno", "pagenumber", "block"]).contains(&id)
        }
        _ => true,
    };
    if volumes.is_empty() && is_relative {
        volumes = header.all(VOLUMES);
    }
    Ok(Roles {
        target,
        size,
        volumes,
        op: header.find(&options.op_column, OPS)?,
        class: header.find(&options.class_column, CLASSES)?,
        seconds: header.find(&None, TIMES)?,
    })
}
