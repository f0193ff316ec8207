//! Works out how a file is laid out from its start. Where two readings are both likely, it
//! refuses to choose.

use downstack_text::{Dialect, Record, Records, quoted};

use super::{Column, Format, InputError, Problem};

const DELIMITERS: [u8; 4] = *b"\t,;|";
const ROWS_SAMPLED: usize = 1000;
/// How far down a header is looked for.
const TITLE_ROWS_MAX: usize = 10;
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
            quotes: format.quotes.unwrap_or(true),
            trim: format.trim.unwrap_or(false),
        };
        let delimiter = match format.delimiter {
            Some(delimiter) => delimiter,
            None => self.delimiter(|delimiter| Dialect { trim: true, ..with(delimiter) })?,
        };
        let rows = self.rows(with(delimiter));
        let is_padded =
            |row: &Record| row.field(1).starts_with(b" ") || row.field(0).ends_with(b" ");
        let padded = rows.iter().filter(|row| is_padded(row)).count();
        // A header is often typed without the spaces that the rows have.
        match rows.iter().find(|row| is_padded(row)) {
            Some(row) if format.trim.is_none() && padded * 2 >= rows.len() => {
                Err(InputError { line: row.line, problem: Problem::Padded })
            }
            _ => Ok(with(delimiter)),
        }
    }

    /// Whether it holds two whole rows, whatever the delimiter is.
    pub(super) fn is_enough(&self, newline: u8) -> bool {
        let rows = |delimiter| self.rows(Dialect { delimiter, newline, quotes: true, trim: false });
        self.is_whole || DELIMITERS.into_iter().all(|delimiter| rows(delimiter).len() >= 2)
    }

    fn delimiter(&self, with: impl Fn(u8) -> Dialect) -> Result<u8, InputError> {
        let line = self.rows(Dialect { quotes: false, ..with(b'\t') }).first().map(|row| row.line);
        let Some(line) = line else { return Ok(b'\t') };
        let mut fits: Vec<Fit> = DELIMITERS.map(|delimiter| self.fit(with(delimiter))).into();
        // Text holds commas and semicolons all the time, and tabs hardly ever.
        if fits[0].splits_most {
            return Ok(b'\t');
        }
        let signs: [fn(&Fit) -> bool; 4] = [
            |it| it.splits_any,
            |it| it.splits_most,
            |it| it.keeps_quotes_whole,
            |it| it.splits_first,
        ];
        for sign in signs {
            if fits.iter().any(sign) {
                fits.retain(sign);
            }
        }
        let problem = match fits[..] {
            [Fit { splits_any: false, .. }, ..] | [] => Problem::NoDelimiter,
            [only] => return Ok(only.delimiter),
            [first, second, ..] => {
                Problem::TwoDelimiters(first.delimiter.into(), second.delimiter.into())
            }
        };
        Err(InputError { line, problem })
    }

    fn fit(&self, dialect: Dialect) -> Fit {
        let mut rows = self.rows(dialect);
        let cuts_quotes =
            |row: &Record| !row.has_quotes && row.fields().any(|it| it.contains(&b'"'));
        let keeps_quotes_whole = !rows.is_empty() && !rows.iter().any(cuts_quotes);
        // A broken quote must not hide the delimiter, so that it is the quote that is reported.
        if rows.is_empty() {
            rows = self.rows(Dialect { quotes: false, ..dialect });
        }
        let split = rows.iter().filter(|row| row.len() > 1).count();
        Fit {
            delimiter: dialect.delimiter,
            splits_any: split > 0,
            splits_most: split * 2 > rows.len(),
            splits_first: rows.first().is_some_and(|row| row.len() > 1),
            keeps_quotes_whole,
        }
    }
}

/// How well a delimiter suits the sample.
#[derive(Clone, Copy)]
struct Fit {
    delimiter: u8,
    splits_any: bool,
    splits_most: bool,
    splits_first: bool,
    keeps_quotes_whole: bool,
}

fn named(row: &Record, name: &str) -> Option<usize> {
    row.fields().position(|field| field.trim_ascii().eq_ignore_ascii_case(name.as_bytes()))
}

/// The columns called `key` and `value`.
fn usual_columns(row: &Record) -> Option<(usize, usize)> {
    named(row, "key").zip(named(row, "value"))
}

pub(super) fn columns(rows: &[Record], format: &Format) -> Result<Columns, InputError> {
    let Some((first, rest)) = rows.split_first() else {
        return Ok(Columns { key: 0, value: 1, count: 2, has_header: false });
    };
    let fail = |problem| InputError { line: first.line, problem };
    if first.len() < 2 {
        return Err(fail(Problem::Title));
    }
    let by_name = [&format.key_column, &format.value_column]
        .iter()
        .any(|it| matches!(it, Some(Column::Name(_))));
    let has_header = match format.header {
        Some(has_header) => has_header,
        None if by_name || usual_columns(first).is_some() => true,
        None => has_header(first, rest).map_err(fail)?,
    };
    let find = |column: &Column| match column {
        Column::Number(number) if (1..=first.len()).contains(number) => Ok(number - 1),
        Column::Number(number) => Err(Problem::NoColumn(number.to_string())),
        Column::Name(name) => named(first, name)
            .filter(|_| has_header)
            .ok_or_else(|| Problem::NoColumn(quoted(name.as_bytes()))),
    };
    let [key, value] =
        [&format.key_column, &format.value_column].map(|it| it.as_ref().map(find).transpose());
    let count = first.filled_len().max(2);
    let usual = usual_columns(first).filter(|_| has_header).or((count == 2).then_some((0, 1)));
    // Choosing one of the usual two for the other's part swaps them.
    let (key, value) = match (key.map_err(fail)?, value.map_err(fail)?, usual) {
        (Some(key), Some(value), _) => {
            return Ok(Columns { key, value, count: first.len(), has_header });
        }
        (.., None) => return Err(fail(Problem::ManyColumns(count))),
        (Some(key), None, Some((a, b))) => (key, if key == b { a } else { b }),
        (None, Some(value), Some((a, b))) => (if value == a { b } else { a }, value),
        (None, None, Some(usual)) => usual,
    };
    Ok(Columns { key, value, count: count.max(key.max(value) + 1), has_header })
}

pub(super) fn has_digit(field: &[u8]) -> bool {
    field.iter().any(u8::is_ascii_digit)
}

/// Whether each field ends in a usual column word, as `user_id` and `fullName` do.
fn reads_like_header(row: &Record) -> bool {
    let is_name = |field: &[u8]| {
        let field = field.trim_ascii();
        COLUMN_WORDS.iter().any(|word| {
            let (before, end) = field.split_at(field.len().saturating_sub(word.len()));
            let starts_word = before.last().is_none_or(|it| {
                b"_ -".contains(it) || (it.is_ascii_lowercase() && end[0].is_ascii_uppercase())
            });
            end.eq_ignore_ascii_case(word.as_bytes()) && starts_word
        })
    };
    row.filled_len() > 1 && row.fields().all(is_name)
}

/// A first row is a header if it both reads like one and differs from the rest. With only one of
/// those signs it could be either.
fn has_header(first: &Record, rest: &[Record]) -> Result<bool, Problem> {
    let is_comment = |row: &Record| row.field(0).starts_with(b"#");
    let is_header = |row: &&Record| usual_columns(row).is_some() || reads_like_header(row);
    if let Some(header) = rest.iter().take(TITLE_ROWS_MAX).find(is_header) {
        return Err(Problem::HeaderBelow(header.line));
    }
    let stands_alone =
        first.filled_len() == 1 && rest.len() >= 2 && rest.iter().all(|row| row.filled_len() > 1);
    if stands_alone || (is_comment(first) && !rest.iter().all(is_comment)) {
        return Err(Problem::MaybeTitle);
    }
    let is_word = |field: &[u8]| {
        field.first().is_some_and(|byte| !byte.is_ascii_digit() && !b"+-.".contains(byte))
    };
    let differs = rest.len() >= 2
        && first.fields().all(is_word)
        && first.fields().enumerate().any(|(index, field)| {
            !has_digit(field) && rest.iter().all(|row| has_digit(row.field(index)))
        });
    match (reads_like_header(first), differs) {
        (true, true) => Ok(true),
        (false, false) => Ok(false),
        _ => Err(Problem::MaybeHeader(format!(
            "{} and {}",
            quoted(first.field(0)),
            quoted(first.field(1))
        ))),
    }
}
