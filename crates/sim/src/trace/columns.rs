//! Works out what a text's columns hold, from its format, the options and its header.

use downstack_policy::eviction::Class;
use downstack_text::{Column, Record, quoted};

use super::names::{
    self, ADDRESSES, CLASSES, IDS, OFFSETS, OPS, PAGES, SECTORS, SIZES, TIMES, VOLUMES, plain,
};
use super::text::class_of;
use super::{Format, ReadOptions, SECTOR_BYTES, recognise};

/// How many columns a note lists.
const LISTED_MAX: usize = 8;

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

impl Target {
    /// The column that it starts in.
    pub(super) fn column(self) -> usize {
        match self {
            Self::Id(at) | Self::Block { offset: at, .. } => at,
            Self::TwitterKey => 1,
            Self::Run => 0,
        }
    }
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

/// The start of a text, in columns.
pub(super) struct Table<'a> {
    pub(super) header: Option<&'a Record>,
    pub(super) rows: &'a [Record],
    pub(super) width: usize,
}

impl Table<'_> {
    pub(super) fn roles(
        &self,
        format: Format,
        options: &ReadOptions,
        notes: &mut Vec<String>,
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
            return Err(format!(
                "the columns of {format} are fixed; to choose them, use --format csv"
            ));
        }
        if self.header.is_some_and(|header| recognise::contradicts(header, format)) {
            return Err(format!(
                "these are not the columns of {format}; go by their names with --format csv, or pass over them with --skip-lines"
            ));
        }
        let roles = match format {
            Format::Csv => self.csv_roles(options, notes)?,
            Format::Arc => only(Target::Run),
            Format::Twitter => {
                Roles { op: Some(5), seconds: Some(0), size: Some(3), ..only(Target::TwitterKey) }
            }
            Format::Msr => Roles {
                size: Some(5),
                volumes: vec![1, 2],
                op: Some(3),
                seconds: Some(0),
                ..only(Target::Block { offset: 4, unit: 1 })
            },
            _ => only(Target::Id(0)),
        };
        let has_unit = format == Format::Csv && matches!(roles.target, Target::Block { .. });
        if options.offset_unit.is_some() && !has_unit {
            return Err(format!(
                "--offset-unit has no effect on this {format}; leave it out, or choose the addresses with --offset-column"
            ));
        }
        if options.reads_only && roles.op.is_none() {
            return Err(
                "--reads-only needs a column that tells reads from writes; give --op-column".into(),
            );
        }
        notes.push(format!("read as {format}: {}", self.describe(format, &roles, options)));
        Ok(Roles { op: roles.op.filter(|_| options.reads_only), ..roles })
    }

    fn all(&self, lists: &[&[&str]]) -> Vec<usize> {
        self.header.map(|header| names::called(header, lists)).unwrap_or_default()
    }

    fn chosen(&self, column: &Column) -> Result<usize, String> {
        match column {
            Column::Number(number) if (1..=self.width).contains(number) => Ok(number - 1),
            Column::Number(number) => {
                Err(format!("there is no column {number}: they run from 1 to {}", self.width))
            }
            Column::Name(name) => match self.all(&[&[&plain(name.as_bytes())]])[..] {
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
        match (column, &self.all(&[names])[..]) {
            (Some(column), _) => self.chosen(column).map(Some),
            (None, &[only]) => Ok(Some(only)),
            (None, _) => Ok(None),
        }
    }

    fn target(&self, options: &ReadOptions, has_size: bool) -> Result<Target, String> {
        let block = |offset: usize| {
            let usual = [(SECTORS, SECTOR_BYTES), (OFFSETS, 1)]
                .into_iter()
                .find(|(names, _)| self.all(&[names]).contains(&offset));
            let unit = options.offset_unit.or(usual.map(|(_, unit)| unit));
            let unit = unit.or((!options.split).then_some(1));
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
        let (ids, addresses) = (self.all(IDS), self.all(ADDRESSES));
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
                "there are {} columns; choose one with --id-column, or for block I/O give --offset-column and --size-column (--format arc, msr or twitter knows its own columns; with --format txt, the whole line is the id)",
                self.width
            )),
        }
    }

    fn csv_roles(&self, options: &ReadOptions, notes: &mut Vec<String>) -> Result<Roles, String> {
        let size = self.find(&options.size_column, SIZES)?;
        let target = self.target(options, size.is_some())?;
        let mut volumes = options
            .volume_columns
            .iter()
            .map(|it| self.chosen(it))
            .collect::<Result<Vec<_>, _>>()?;
        // An address means nothing without its disk, nor a page's number without its file.
        let is_relative = match target {
            Target::Id(id) => self.all(&[PAGES, SECTORS, OFFSETS]).contains(&id),
            _ => true,
        };
        if volumes.is_empty() && is_relative {
            volumes = self.all(&[VOLUMES]);
        }
        let mut class = self.find(&options.class_column, CLASSES)?;
        if let (Some(at), None) = (class, &options.class_column)
            && let Some(row) =
                self.rows.iter().find(|it| it.len() > at && class_of(it.field(at)).is_none())
        {
            notes.push(format!(
                "{} is ignored, since line {} has {} there, and a class is from 0 to {}",
                self.list(&[at]),
                row.line,
                quoted(row.field(at)),
                Class::MAX
            ));
            class = None;
        }
        let (op, seconds) = (self.find(&options.op_column, OPS)?, self.find(&None, TIMES)?);
        Ok(Roles { target, size, volumes, op, class, seconds })
    }

    fn describe(&self, format: Format, roles: &Roles, options: &ReadOptions) -> String {
        let Roles { target, size, volumes, op, class, seconds } = roles;
        let first = self.list(&[target.column()]);
        let mut text = match target {
            _ if format == Format::Txt => return "each line is an id".into(),
            Target::Run => {
                return "each row is expanded to a run of blocks, from column 1 and as long as column 2".into();
            }
            Target::Block { unit, .. } if options.split => {
                let unit =
                    if *unit == 1 { "bytes".into() } else { format!("units of {unit} bytes") };
                format!(
                    "addresses in {first}, in {unit}; lengths in {}",
                    self.list(size.as_slice())
                )
            }
            _ => format!("ids in {first}"),
        };
        let op_used = op.filter(|_| options.reads_only);
        for (role, columns) in [
            ("volumes", &volumes[..]),
            ("operations", op_used.as_slice()),
            ("classes", class.as_slice()),
        ] {
            if !columns.is_empty() {
                text += &format!("; {role} in {}", self.list(columns));
            }
        }
        let known = [Some(target.column()), *size, *op, *class, *seconds];
        let is_ignored = |at: &usize| !known.contains(&Some(*at)) && !volumes.contains(at);
        let ignored = Vec::from_iter((0..self.width).filter(is_ignored));
        if format == Format::Csv && !ignored.is_empty() {
            text += &format!(
                "; ignoring {} (--volume-column makes a column part of the id)",
                self.list(&ignored)
            );
        }
        text
    }

    /// As in `columns 1 "host", 2 "disk"`.
    fn list(&self, columns: &[usize]) -> String {
        let name = |&at: &usize| match self.header {
            Some(header) => format!("{} {}", at + 1, quoted(header.field(at))),
            None => (at + 1).to_string(),
        };
        format!(
            "column{} {}{}",
            if columns.len() > 1 { "s" } else { "" },
            Vec::from_iter(columns.iter().take(LISTED_MAX).map(name)).join(", "),
            if columns.len() > LISTED_MAX { " and more" } else { "" }
        )
    }
}
