//! Works out how a file is laid out from its start. Where two readings are both likely, it
//! refuses to choose.

use super::records::{Dialect, Record, Records};
use super::{Column, Format, InputError, Problem};
use crate::error::quoted;

const DELIMITERS: [u8; 4] = *b"\t,;|";
const ROWS_SAMPLED: usize = 1000;
/// Words that name a column far more often than they fill one.
const COLUMN_WORDS: [&str; 30] = [
    "address",
    "amount",
    "body",
    "code",
    "content",
    "count",
    "data",
    "date",
    "definition",
    "description",
    "email",
    "id",
    "key",
    "keys",
    "label",
    "name",
    "number",
    "path",
    "payload",
    "price",
    "score",
    "sku",
    "term",
    "text",
    "title",
    "url",
    "user",
    "val",
    "value",
    "values",
];

/// The start of a file, after any lines that are skipped.
pub(super) struct Sample<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) is_whole: bool,
    pub(super) first_line: u64,
}

/// Which columns count.
#[derive(Clone, Copy, Debug)]
pub(super) struct Columns {
    pub(super) key: usize,
    pub(super) value: usize,
    /// A row may fill no more than this many.
    pub(super) count: usize,
    pub(super) has_header: bool,
}

impl Sample<'_> {
    /// The rows up to the first that cannot be read, which the real reading will report.
    pub(super) fn rows(&self, dialect: Dialect) -> Vec<Record> {
        let (mut records, mut record) =
            (Records::new(self.bytes, dialect, self.first_line), Record::default());
        let next = || records.next(&mut record).is_ok_and(|more| more).then(|| record.clone());
        let mut rows: Vec<Record> = std::iter::from_fn(next).take(ROWS_SAMPLED).collect();
        if !self.is_whole && rows.len() > 1 {
            rows.pop();
        }
        rows
    }

    pub(super) fn dialect(&self, format: &Format, newline: u8) -> Result<Dialect, InputError> {
        let with = |delimiter| Dialect {
            delimiter,
            newline,
            quotes: format.quotes,
            trim: format.trim.unwrap_or(false),
        };
        let delimiter = match format.delimiter {
            Some(delimiter) => delimiter,
            None => self.delimiter(|delimiter| Dialect { trim: true, ..with(delimiter) })?,
        };
        let rows = self.rows(with(delimiter));
        let is_padded =
            |row: &Record| row.field(1).starts_with(b" ") || row.field(0).ends_with(b" ");
        match rows.first() {
            Some(first) if format.trim.is_none() && rows.iter().all(is_padded) => {
                Err(InputError { line: first.line, problem: Problem::Padded })
            }
            _ => Ok(with(delimiter)),
        }
    }

    fn delimiter(&self, with: impl Fn(u8) -> Dialect) -> Result<u8, InputError> {
        let fits = DELIMITERS.map(|delimiter| {
            let mut rows = self.rows(with(delimiter));
            // A broken quote must not hide the delimiter, so that it is the quote that is reported.
            if rows.is_empty() {
                rows = self.rows(Dialect { quotes: false, ..with(delimiter) });
            }
            let split = rows.iter().filter(|row| row.len() > 1).count();
            let regular = split > 0 && rows.iter().all(|row| row.len() == rows[0].len());
            (delimiter, regular, split, rows.len())
        });
        let line = self.rows(Dialect { quotes: false, ..with(b'\t') }).first().map(|row| row.line);
        let Some(line) = line else { return Ok(b'\t') };
        let regular: Vec<u8> = fits.iter().filter(|fit| fit.1).map(|fit| fit.0).collect();
        // Text holds commas and semicolons all the time, and tabs hardly ever.
        match (fits[0], &regular[..]) {
            ((tab, _, split, rows), _) if split * 2 > rows => Ok(tab),
            (_, &[only]) => Ok(only),
            (_, &[first, second, ..]) => Err(InputError {
                line,
                problem: Problem::TwoDelimiters(first.into(), second.into()),
            }),
            _ => match fits.iter().rev().max_by_key(|fit| fit.2) {
                Some(&(likeliest, _, 1.., _)) => Ok(likeliest),
                _ => Err(InputError { line, problem: Problem::NoDelimiter }),
            },
        }
    }
}

pub(super) fn columns(rows: &[Record], format: &Format) -> Result<Columns, InputError> {
    let Some((first, rest)) = rows.split_first() else {
        return Ok(Columns { key: 0, value: 1, count: 2, has_header: false });
    };
    let fail = |problem| InputError { line: first.line, problem };
    if first.len() < 2 {
        return Err(fail(Problem::Title));
    }
    let named = |name: &str| {
        (0..first.len())
            .find(|&index| first.field(index).trim_ascii().eq_ignore_ascii_case(name.as_bytes()))
    };
    let by_name = [&format.key_column, &format.value_column]
        .iter()
        .any(|it| matches!(it, Some(Column::Name(_))));
    let usual = named("key").zip(named("value"));
    let has_header = match format.header {
        Some(has_header) => has_header,
        None if by_name || usual.is_some() => true,
        None => has_header(first, rest).map_err(fail)?,
    };
    let usual = usual.filter(|_| has_header);
    let count = first.filled_len().max(2);
    let choose = |column: &Option<Column>, usual: Option<usize>, place: usize| match column {
        Some(Column::Number(number)) if (1..=first.len()).contains(number) => Ok(number - 1),
        Some(Column::Number(number)) => Err(Problem::NoColumn(number.to_string())),
        Some(Column::Name(name)) => named(name)
            .filter(|_| has_header)
            .ok_or_else(|| Problem::NoColumn(quoted(name.as_bytes()))),
        None => usual.or((count == 2).then_some(place)).ok_or(Problem::ManyColumns(count)),
    };
    // Of two columns, choosing one chooses the other.
    let chosen_value = choose(&format.value_column, usual.map(|it| it.1), 1);
    let other = |column: Option<&usize>| usize::from(column == Some(&0));
    let key = choose(&format.key_column, usual.map(|it| it.0), other(chosen_value.as_ref().ok()))
        .map_err(fail)?;
    let value =
        choose(&format.value_column, usual.map(|it| it.1), other(Some(&key))).map_err(fail)?;
    let chosen = format.key_column.is_some() && format.value_column.is_some();
    Ok(Columns {
        key,
        value,
        count: if chosen { first.len() } else { count.max(key.max(value) + 1) },
        has_header,
    })
}

/// A first row is a header if it both reads like one and differs from the rest. With only one of
/// those signs it could be either.
fn has_header(first: &Record, rest: &[Record]) -> Result<bool, Problem> {
    let columns = 0..first.filled_len();
    let has_digit = |field: &[u8]| field.iter().any(u8::is_ascii_digit);
    let is_name = |field: &[u8]| {
        let text = String::from_utf8_lossy(field).to_ascii_lowercase();
        let last_word = text.trim().rsplit(['_', ' ', '-']).next().unwrap_or_default();
        COLUMN_WORDS.contains(&last_word)
    };
    let reads_like_one =
        columns.len() > 1 && columns.clone().all(|index| is_name(first.field(index)));
    let differs = rest.len() >= 2
        && columns
            .clone()
            .all(|index| !has_digit(first.field(index)) && !first.field(index).is_empty())
        && columns.clone().any(|index| rest.iter().all(|row| has_digit(row.field(index))));
    match (reads_like_one, differs) {
        (true, true) => Ok(true),
        (false, false) => Ok(false),
        _ => Err(Problem::MaybeHeader(format!(
            "{} and {}",
            quoted(first.field(0)),
            quoted(first.field(1))
        ))),
    }
}
