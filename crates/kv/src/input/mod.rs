//! Reads keys and values from TSV and CSV, as people and spreadsheets save them.
//!
//! ```
//! use downstack_kv::input::{Format, Reader};
//!
//! let text = "\u{feff}key;value\r\npear;\"green; sometimes\"\r\n\r\n";
//! let mut reader = Reader::new(text.as_bytes(), &Format::default())?;
//! let row = reader.next_row()?.expect("there is a row");
//! assert_eq!((row.line, row.key, row.value), (2, &b"pear"[..], &b"green; sometimes"[..]));
//! # Ok::<(), downstack_kv::input::InputError>(())
//! ```

mod detect;

use std::io::{self, BufReader, Cursor, Read};

pub use downstack_text::Column;
use downstack_text::{Fault, RECORD_BYTES_MAX, Record, Records, SplitError};

use self::detect::{Columns, Sample};

// A row has room for the longest value, and for other columns beside it.
const _: () = assert!(RECORD_BYTES_MAX >= crate::VALUE_BYTES_MAX + (1 << 20));

const SAMPLE_BYTES: usize = 1 << 20;
const BUFFER_BYTES: usize = 256 << 10;
const OTHER_FORMATS: [(&[u8], &str); 5] = [
    (b"\x1f\x8b\x08", "compressed with gzip"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd"),
    (b"\xfd7zXZ\0", "compressed with xz"),
    (b"PK\x03\x04", "a zip archive or an Excel workbook"),
    (b"\xd0\xcf\x11\xe0", "an old Excel workbook"),
];

/// What is known about a file. Whatever is `None` is worked out from its first MiB.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Format {
    /// The byte between columns. A tab, a comma, a semicolon and a bar are recognised.
    pub delimiter: Option<u8>,
    /// Whether the first row names the columns.
    pub header: Option<bool>,
    /// Whether a field that starts with `"` is quoted. If not said it is, unless in TSV the
    /// quotes enclose what looks like other rows, which is an error.
    pub quotes: Option<bool>,
    /// Whether spaces around fields are dropped. If not said they are kept, unless most rows have
    /// some, which is an error.
    pub trim: Option<bool>,
    /// Lines to pass over at the start, such as a title.
    pub skip_lines: u64,
    /// The key's column.
    pub key_column: Option<Column>,
    /// The value's column.
    pub value_column: Option<Column>,
}

/// What is wrong with a file, and where. It names the flag of `downstack kv load` that settles it,
/// and each of those sets the field of [`Format`] that has its name.
#[derive(Debug, thiserror::Error)]
#[error("line {line}: {problem}")]
pub struct InputError {
    line: u64,
    problem: Problem,
}

impl InputError {
    /// The line, counted from 1.
    pub fn line(&self) -> u64 {
        self.line
    }

    fn split(SplitError { line, fault }: SplitError) -> Self {
        Self { line, problem: Problem::Split(fault) }
    }
}

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("{0}")]
    Io(io::Error),
    #[error("this is {0}, not text; convert it to TSV or CSV, or pipe it in with - as the file")]
    OtherFormat(&'static str),
    #[error("this looks like UTF-16 without a byte-order mark; save it as UTF-8")]
    Utf16,
    #[error(
        "there is no tab, comma, semicolon or bar between a key and a value; name the delimiter with --delimiter"
    )]
    NoDelimiter,
    #[error("the columns could be separated by {0:?} or by {1:?}; say which with --delimiter")]
    TwoDelimiters(char, char),
    #[error(
        "many rows have spaces beside the delimiter; drop them with --trim, or keep them with --no-trim"
    )]
    Padded,
    #[error(
        "this line has only one column; if it is a title or a comment, pass over it with --skip-lines"
    )]
    Title,
    #[error("{0} could be column names or a row; say which with --header or --no-header")]
    MaybeHeader(String),
    #[error("there are {0} columns; choose two with --key-column and --value-column")]
    ManyColumns(usize),
    #[error("there is no column {0}")]
    NoColumn(String),
    #[error("line {0} looks like the header; pass over what is above it with --skip-lines {skip}, or load every line with --no-header", skip = .0 - 1)]
    HeaderBelow(u64),
    #[error(
        "this could be a title or a comment; pass over it with --skip-lines, or load it with --no-header"
    )]
    MaybeTitle,
    #[error("this row starts with a byte-order mark, as if two files were joined; remove the mark")]
    SecondMark,
    #[error(
        "a quoted field runs over what look like other rows; say whether quotes enclose fields with --quotes or --no-quotes"
    )]
    QuotedRows,
    #[error(
        "this row has {found} column(s) and needs {needed}; is it cut short, or is --delimiter needed?"
    )]
    TooFew { found: usize, needed: usize },
    #[error(
        "this row has {found} columns, and the first has {expected}; put a value that holds the delimiter in quotes"
    )]
    TooMany { found: usize, expected: usize },
    #[error(
        "this row repeats the header, as if two files were joined; remove it, or load every line with --no-header"
    )]
    HeaderAgain,
    #[error(transparent)]
    Split(Fault),
}

/// One key and its value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Row<'a> {
    /// The line that it starts on.
    pub line: u64,
    /// The key.
    pub key: &'a [u8],
    /// The value.
    pub value: &'a [u8],
}

/// Reads rows one at a time. Bytes are kept as they are, except that UTF-16 becomes UTF-8.
pub struct Reader<'a> {
    records: Records<BufReader<Box<dyn Read + 'a>>>,
    record: Record,
    header: Option<Record>,
    columns: Columns,
    notes: Vec<String>,
    /// Much TSV has no quoting, so a quote there may be only data.
    doubts_quotes: bool,
    noted_quotes: bool,
}

impl<'a> Reader<'a> {
    /// Reads the start of `source` and works out what `format` leaves open.
    pub fn new(source: impl Read + 'a, format: &Format) -> Result<Self, InputError> {
        let at_start = |problem| InputError { line: 1, problem };
        let mut text = downstack_text::decoded(source);
        let mut start = Vec::new();
        text.by_ref()
            .take(SAMPLE_BYTES as u64)
            .read_to_end(&mut start)
            .map_err(|it| at_start(Problem::Io(it)))?;
        if format.delimiter.is_none() {
            check_is_text(&start).map_err(at_start)?;
        }
        let (newline, mut is_whole) = (downstack_text::newline(&start), start.len() < SAMPLE_BYTES);
        if !(Sample { bytes: &start, is_whole, first_line: 1 }).is_enough(newline) {
            let more = text.by_ref().take(RECORD_BYTES_MAX as u64).read_to_end(&mut start);
            is_whole = more.map_err(|it| at_start(Problem::Io(it)))? < RECORD_BYTES_MAX;
        }

        let mut format = format.clone();
        // Excel's way of naming the delimiter.
        if let [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] = start[..] {
            (format.delimiter, format.skip_lines) =
                (format.delimiter.or(Some(delimiter)), format.skip_lines.max(1));
        }
        let skipped =
            start.split_inclusive(|&byte| byte == newline).take(format.skip_lines as usize);
        let skipped_bytes: usize = skipped.map(<[u8]>::len).sum();
        if skipped_bytes >= SAMPLE_BYTES {
            return Err(at_start(Problem::Io(io::Error::other(
                "--skip-lines can pass over at most 1 MiB",
            ))));
        }
        start.drain(..skipped_bytes);

        let first_line = format.skip_lines.saturating_add(1).min(SAMPLE_BYTES as u64);
        let sample = Sample { bytes: &start, is_whole, first_line };
        let dialect = sample.dialect(&format, newline)?;
        let rows = sample.rows(dialect);
        let columns = detect::columns(&rows, &format)?;
        let header = rows.first().filter(|_| columns.has_header).cloned();

        let mut notes = Vec::new();
        if let Some(header) = header.as_ref().filter(|_| format.header.is_none()) {
            notes.push(format!(
                "line {} is taken as a header (--no-header loads it as a row)",
                header.line
            ));
        }
        let has_no_digits = |row: &&Record| !row.fields().any(detect::has_digit);
        if let Some(row) = rows
            .first()
            .filter(has_no_digits)
            .filter(|_| format.header.is_none() && header.is_none())
        {
            notes.push(format!("line {} is loaded as a row (--header passes over it)", row.line));
        }
        let is_padded =
            |row: &&Record| row.field(columns.key).trim_ascii() != row.field(columns.key);
        if let Some(row) = rows
            .iter()
            .skip(columns.has_header.into())
            .find(is_padded)
            .filter(|_| format.trim.is_none())
        {
            notes.push(format!(
                "spaces around a key, as on line {}, are kept (--trim drops them)",
                row.line
            ));
        }
        if str::from_utf8(&start).is_err_and(|error| error.error_len().is_some()) {
            notes.push("the file is not UTF-8; its bytes are loaded as they are".into());
        }

        let source: Box<dyn Read + 'a> = Box::new(Cursor::new(start).chain(text));
        let mut records =
            Records::new(BufReader::with_capacity(BUFFER_BYTES, source), dialect, first_line);
        let mut record = Record::default();
        if header.is_some() {
            records.next(&mut record).map_err(InputError::split)?;
        }
        let doubts_quotes = dialect.delimiter == b'\t' && format.quotes.is_none();
        Ok(Self { records, record, header, columns, notes, doubts_quotes, noted_quotes: false })
    }

    /// What has been decided so far that the user may want to know.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// The next row. Blank lines, and rows whose columns are all blank, are passed over.
    pub fn next_row(&mut self) -> Result<Option<Row<'_>>, InputError> {
        if !self.records.next(&mut self.record).map_err(InputError::split)? {
            return Ok(None);
        }
        let (record, Columns { key, value, count, .. }) = (&self.record, self.columns);
        let row = Row { line: record.line, key: record.field(key), value: record.field(value) };
        let (needed, in_doubt) = (key.max(value) + 1, self.doubts_quotes && record.has_quotes);
        if in_doubt && !std::mem::replace(&mut self.noted_quotes, true) {
            self.notes.push(format!(
                "quotes around fields, as on line {}, are removed (--no-quotes keeps them)",
                row.line
            ));
        }
        let holds_rows =
            |field: &[u8]| field.contains(&b'\t') && field.iter().any(|it| b"\r\n".contains(it));
        let problem = match &self.header {
            _ if in_doubt && record.fields().any(holds_rows) => Problem::QuotedRows,
            _ if record.field(0).starts_with("\u{feff}".as_bytes()) => Problem::SecondMark,
            _ if record.len() < needed => Problem::TooFew { found: record.len(), needed },
            _ if record.filled_len() > count => {
                Problem::TooMany { found: record.filled_len(), expected: count }
            }
            Some(header) if (row.key, row.value) == (header.field(key), header.field(value)) => {
                Problem::HeaderAgain
            }
            _ => return Ok(Some(row)),
        };
        Err(InputError { line: row.line, problem })
    }
}

fn check_is_text(start: &[u8]) -> Result<(), Problem> {
    if let Some((_, what)) = OTHER_FORMATS.iter().find(|(magic, _)| start.starts_with(magic)) {
        return Err(Problem::OtherFormat(what));
    }
    if downstack_text::is_bare_utf16(start) { Err(Problem::Utf16) } else { Ok(()) }
}
