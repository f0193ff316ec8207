//! Writes a trace's accesses in another format.

use std::io::{BufWriter, Write};

use downstack_policy::eviction::Class;
use rustc_hash::FxHashMap;
use zerocopy::IntoBytes;

use crate::belady::{Future, NEVER};
use crate::trace::OracleGeneral;
use crate::{Access, Error, Failure, Format, Trace};

/// A whole trace, in memory: about 32 bytes for each access.
pub struct Sequence {
    rows: Vec<Row>,
    future: Future,
}

struct Row {
    access: Access,
    seconds: u32,
    bytes: u32,
}

impl Sequence {
    /// Reads all of `trace`.
    pub fn of(trace: &mut Trace<'_>) -> Result<Self, Error> {
        let too_long = |_| {
            Error::Unsuitable("the trace does not fit in memory; --limit takes its start".into())
        };
        let (mut rows, mut future) = (Vec::new(), Future::default());
        while let Some(request) = trace.next_request()? {
            if request.counted() == 0 {
                continue;
            }
            let (start, seconds, bytes) =
                (rows.len(), request.seconds, request.object_bytes.max(1));
            rows.try_reserve(request.pages as usize)
                .map_err(|_| Failure::NoMemory)
                .map_err(too_long)?;
            rows.extend(request.accesses().map(|access| Row { access, seconds, bytes }));
            future.extend(rows[start..].iter().map(|row| row.access)).map_err(too_long)?;
        }
        Ok(Self { rows, future })
    }

    /// How many accesses it has.
    pub fn accesses(&self) -> u64 {
        self.rows.len() as u64
    }

    /// Whether its ids are strings or have volumes, and so are written as 1, 2, 3 and so on.
    pub fn is_renumbered(&self) -> bool {
        self.rows.iter().any(|row| row.access.key().file != 0)
    }

    /// Whether any access has a class. Only csv keeps them.
    pub fn has_classes(&self) -> bool {
        self.rows.iter().any(|row| row.access.class() != Class::DEFAULT)
    }

    /// Whether any access has a time. Where the trace gives none in seconds, it is written as 0.
    pub fn has_times(&self) -> bool {
        self.rows.iter().any(|row| row.seconds != 0)
    }

    /// Whether [`Self::write`] can write this format.
    pub fn can_write(format: Format) -> Result<(), Error> {
        match format {
            Format::Txt | Format::Csv | Format::OracleGeneral => Ok(()),
            _ => Err(Error::Unsuitable(format!(
                "txt, csv and oracle-general can be written, and {format} cannot"
            ))),
        }
    }

    /// Writes it as txt, csv or oracle-general.
    pub fn write(&self, format: Format, out: impl Write) -> Result<(), Error> {
        Self::can_write(format)?;
        let (mut out, mut numbers) = (BufWriter::new(out), FxHashMap::default());
        let (is_renumbered, has_classes) = (self.is_renumbered(), self.has_classes());
        if format == Format::Csv {
            writeln!(out, "time,id,size{}", if has_classes { ",class" } else { "" })?;
        }
        for (&Row { access, seconds, bytes }, &next) in self.rows.iter().zip(&self.future.next) {
            let unused = numbers.len() as u64 + 1;
            let id = if is_renumbered {
                *numbers.entry(access.key()).or_insert(unused)
            } else {
                access.key().page
            };
            match format {
                Format::Txt => writeln!(out, "{id}")?,
                Format::Csv if has_classes => {
                    writeln!(out, "{seconds},{id},{bytes},{}", access.class().number())?
                }
                Format::Csv => writeln!(out, "{seconds},{id},{bytes}")?,
                _ => {
                    let next_access = if next == NEVER { -1 } else { i64::from(next) + 1 }.into();
                    let record = OracleGeneral {
                        seconds: seconds.into(),
                        id: id.into(),
                        bytes: bytes.into(),
                        next_access,
                    };
                    out.write_all(record.as_bytes())?;
                }
            }
        }
        Ok(out.flush()?)
    }
}
