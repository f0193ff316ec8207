//! Works out how a text is laid out from its start. Where two readings are both likely, it
//! refuses to choose.

use downstack_text::{Dialect, Record, Records, quoted};

use super::columns::{self, Roles};
use super::{Format, ReadOptions};
use crate::Error;

/// In order of preference: text holds spaces all the time, and tabs hardly ever.
const DELIMITERS: [u8; 5] = *b"\t,;| ";
const ROWS_SAMPLED: usize = 1000;
const TWITTER_OPS: [&str; 11] =
    ["get", "gets", "set", "add", "replace", "cas", "append", "prepend", "delete", "incr", "decr"];

/// The start of a text, after any lines that are skipped.
pub(super) struct Sample<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) is_whole: bool,
    pub(super) first_line: u64,
}

pub(super) struct Layout {
    pub(super) format: Format,
    pub(super) dialect: Dialect,
    pub(super) header: Option<Record>,
    /// The first line that is data.
    pub(super) first_line: u64,
    /// Whether a line that starts with `#` is a comment.
    pub(super) has_comments: bool,
    /// How many columns a row has.
    pub(super) width: usize,
    pub(super) roles: Roles,
}

/// Whether a row is one of the `*` lines of the LIRS traces.
pub(super) fn is_marker(row: &Record) -> bool {
    row.field(0) == b"*" && row.filled_len() == 1
}

pub(super) fn is_comment(row: &Record) -> bool {
    row.field(0).starts_with(b"#")
}

fn is_number(field: &[u8]) -> bool {
    field.iter().any(u8::is_ascii_digit)
        && field.iter().all(|it| it.is_ascii_digit() || b"+-.".contains(it))
}

impl Sample<'_> {
    /// The rows up to the first that cannot be read, which the real reading will report.
    fn rows(&self, dialect: Dialect) -> Vec<Record> {
        let (mut records, mut record) =
            (Records::new(self.bytes, dialect, self.first_line), Record::default());
        let next = || records.next(&mut record).is_ok_and(|more| more).then(|| record.clone());
        let mut rows: Vec<Record> =
            std::iter::from_fn(next).filter(|row| !is_marker(row)).take(ROWS_SAMPLED).collect();
        if !self.is_whole && rows.len() > 1 {
            rows.pop();
        }
        rows
    }

    pub(super) fn layout(
        &self,
        newline: u8,
        options: &ReadOptions,
        notes: &mut Vec<String>,
    ) -> Result<Layout, Error> {
        let with = |delimiter| Dialect { delimiter, newline, quotes: options.quotes, trim: true };
        let dialect = with(match (options.format, options.delimiter) {
            (Some(Format::Txt), _) => newline,
            (_, Some(delimiter)) => delimiter,
            _ => self.delimiter(with)?.unwrap_or(newline),
        });
        let mut rows = self.rows(dialect);
        // A hashtag can be an id, so `#` marks comments only if it starts the file and little else.
        let leading = rows.iter().take_while(|row| is_comment(row)).count();
        let later = rows[leading..].iter().filter(|row| is_comment(row)).count();
        let has_comments = (1..rows.len()).contains(&leading)
            && later * 10 < rows.len() - leading
            && options.header != Some(false);
        let mut header = None;
        if has_comments {
            let (last, width) = (&rows[leading - 1], rows[leading].filled_len());
            header = (last.filled_len() == width && columns::is_named(last)).then(|| last.clone());
            notes.push(
                "lines that start with # are taken as comments (--no-header reads them as data)"
                    .into(),
            );
            rows.retain(|row| !is_comment(row));
        }
        if header.is_none() && has_header(&rows, options, notes)? {
            header = Some(rows.remove(0));
        }
        let first_line = rows
            .first()
            .map(|row| row.line)
            .or(header.as_ref().map(|row| row.line + 1))
            .unwrap_or(0);
        let format = options.format.unwrap_or_else(|| recognise(&rows, header.as_ref(), options));
        let model = header.as_ref().or(rows.first());
        let width = match format {
            Format::Twitter | Format::Msr => 7,
            Format::Arc => 4,
            _ => model.map_or(1, Record::len),
        };
        let filled = rows.iter().chain(model).map(Record::filled_len).max().unwrap_or(1).min(width);
        let roles = columns::roles(format, header.as_ref(), filled, options)
            .map_err(|problem| Error::line(model.map_or(1, |row| row.line), problem))?;
        // Twitter's keys are never quoted, and can start with a quote.
        let quotes = options.quotes
            && (format != Format::Twitter || rows.first().is_some_and(|row| row.has_quotes));
        Ok(Layout {
            format,
            dialect: Dialect { quotes, ..dialect },
            header,
            first_line,
            has_comments,
            width: filled.max(if format == Format::Csv { 1 } else { width }),
            roles,
        })
    }

    /// The delimiter that splits most rows, if there is one.
    fn delimiter(&self, with: impl Fn(u8) -> Dialect) -> Result<Option<u8>, Error> {
        let mut fits = Vec::new();
        for delimiter in DELIMITERS {
            // A broken quote must not hide the delimiter, so that it is the quote that is reported.
            let mut rows = self.rows(with(delimiter));
            if rows.is_empty() {
                rows = self.rows(Dialect { quotes: false, ..with(delimiter) });
            }
            rows.retain(|row| !is_comment(row));
            let widths = || rows.iter().map(Record::len);
            let splits_header = delimiter != b' '
                && rows.first().is_some_and(|row| row.len() > 1 && columns::is_named(row));
            if splits_header || widths().filter(|&width| width > 1).count() * 2 > rows.len() {
                fits.push((delimiter, widths().min() == widths().max(), rows[0].line));
            }
        }
        if fits.iter().any(|&(_, is_even, _)| is_even) {
            fits.retain(|&(delimiter, is_even, _)| is_even || delimiter == b'\t');
        }
        match fits[..] {
            [] => Ok(None),
            [(only, ..)] | [(only, ..), (b' ', ..)] | [(only @ b'\t', ..), ..] => Ok(Some(only)),
            [(first, _, line), (second, ..), ..] => {
                let [first, second] = [first, second].map(char::from);
                let problem = format!(
                    "the columns could be separated by {first:?} or by {second:?}; say which with --delimiter"
                );
                Err(Error::line(line, problem))
            }
        }
    }
}

fn has_header(
    rows: &[Record],
    options: &ReadOptions,
    notes: &mut Vec<String>,
) -> Result<bool, Error> {
    let Some((first, rest)) = rows.split_first() else { return Ok(false) };
    let is_even = rest.iter().all(|row| row.filled_len() > first.filled_len());
    let is_header = |row: &&Record| columns::is_named(row) && !row.fields().any(is_number);
    let is_above_header =
        rest.first().filter(is_header).is_some_and(|row| row.filled_len() > first.filled_len());
    if options.header.is_none()
        && (is_above_header || (first.filled_len() == 1 && rest.len() >= 2 && is_even))
    {
        let problem =
            format!("this could be a title; pass over it with --skip-lines {}", first.line);
        return Err(Error::line(first.line, problem));
    }
    if let Some(has_header) = options.header {
        return Ok(has_header);
    }
    if options.columns().any(|it| matches!(it, downstack_text::Column::Name(_))) {
        return Ok(true);
    }
    let differs = |like: fn(&[u8]) -> bool| {
        let differs_in = |(index, field): (usize, &[u8])| {
            !like(field) && rest.iter().all(|row| like(row.field(index)))
        };
        !rest.is_empty() && first.fields().enumerate().any(differs_in)
    };
    let recurs = rest.iter().any(|row| row.fields().eq(first.fields())) && first.filled_len() == 1;
    let is_words =
        !recurs && !first.fields().any(|field| field.first().is_some_and(u8::is_ascii_digit));
    let is_header = is_words && (columns::is_named(first) || differs(is_number));
    let has_digit = |field: &[u8]| field.iter().any(u8::is_ascii_digit);
    if is_header {
        notes.push(format!(
            "line {} is taken as a header (--no-header reads it as data)",
            first.line
        ));
    } else if is_words && rest.len() >= 2 && differs(has_digit) {
        let problem = format!(
            "{} could be a column's name or data; say which with --header or --no-header",
            quoted(first.field(0))
        );
        return Err(Error::line(first.line, problem));
    }
    Ok(is_header)
}

fn recognise(rows: &[Record], header: Option<&Record>, options: &ReadOptions) -> Format {
    let all = |holds: &dyn Fn(&Record) -> bool| {
        // The last row may be cut short, which the real reading will report.
        let whole = rows.len().saturating_sub(usize::from(rows.len() > 1));
        !rows.is_empty() && rows[..whole].iter().all(holds)
    };
    let is_any_of = |field: &[u8], words: &[&str]| {
        words.iter().any(|it| field.eq_ignore_ascii_case(it.as_bytes()))
    };
    let is_twitter = |row: &Record| {
        let len = row.filled_len();
        len >= 7
            && is_any_of(row.field(len - 2), &TWITTER_OPS)
            && [0, len - 5, len - 4, len - 1].iter().all(|&at| is_number(row.field(at)))
    };
    let is_msr = |row: &Record| {
        row.filled_len() == 7
            && is_any_of(row.field(3), &["read", "write"])
            && [0, 2, 4, 5].iter().all(|&at| is_number(row.field(at)))
            && !is_number(row.field(1))
    };
    let is_arc = |row: &Record| row.filled_len() == 4 && row.fields().all(is_number);
    // Its last column numbers the requests, or is not filled in.
    let number = |row: &Record| super::text::whole_number(row.field(3));
    let counts_up = rows
        .windows(2)
        .filter(|pair| number(&pair[0]).map(|it| it.wrapping_add(1)) != number(&pair[1]))
        .count()
        <= rows.len() / 10;
    let is_arc_order = header.is_none()
        && number(rows.first().unwrap_or(&Record::default())) == Some(0)
        && (counts_up || all(&|row| row.field(2) == b"0" && row.field(3) == b"0"));
    match () {
        () if options.columns().next().is_some() => Format::Csv,
        () if rows.iter().chain(header).all(|row| row.len() == 1) => Format::Txt,
        () if all(&is_twitter) => Format::Twitter,
        () if all(&is_msr) => Format::Msr,
        () if all(&is_arc) && (is_arc_order || options.hint == Some(Format::Arc)) => Format::Arc,
        () => Format::Csv,
    }
}
