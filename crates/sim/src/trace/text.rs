//! The formats that are text: a request to a row.

use std::io::{BufReader, Read};

use downstack_policy::eviction::{Class, Key};
use downstack_text::{Record, Records, quoted};
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_128_with_seed;

use super::columns::Target;
use super::layout::{Layout, Sample};
use super::open::{BUFFER_BYTES, Input, replayed};
use super::rows::Inspector;
use super::{BATCH, Format, ReadOptions, Request, Source, Splitter, scsi_writes};
use crate::Error;

const SAMPLE_BYTES: usize = 256 << 10;
/// A sample grows, up to this, until it has a few lines.
const LONG_SAMPLE_BYTES: usize = 64 << 20;
const SAMPLE_LINES_MIN: u64 = 4;
const VOLUMES_MAX: usize = 1 << 22;
/// Set in the `file` of a key that is the hash of a string, and in no volume's number.
const HASHED: u32 = 1 << 31;
/// Windows counts time in these, from so many seconds before 1970.
const WINDOWS_TICKS_PER_SECOND: u64 = 10_000_000;
const WINDOWS_EPOCH_SECONDS: u64 = 11_644_473_600;

pub(super) struct Text<'a> {
    records: Records<BufReader<Input<'a>>>,
    record: Record,
    layout: Layout,
    inspector: Inspector,
    splitter: Splitter,
    /// By the hash of their names.
    volumes: FxHashMap<u128, u32>,
    /// How many ids have been numbers, and how many strings.
    kinds: [u64; 2],
    /// What follows the requests that have been given.
    failure: Option<Error>,
}

/// Decimal digits, and nothing else.
pub(super) fn whole_number(field: &[u8]) -> Option<u64> {
    let add = |sum: u64, &byte: &u8| {
        sum.checked_mul(10)?.checked_add(char::from(byte).to_digit(10)?.into())
    };
    field.iter().try_fold(0, add).filter(|_| !field.is_empty())
}

pub(super) fn class_of(field: &[u8]) -> Option<Class> {
    Class::new(whole_number(field)?.try_into().ok()?)
}

/// A time without its fraction. That of `msr` is counted from 1970, unless it is earlier.
fn seconds_of(field: &[u8], format: Format) -> Option<u32> {
    let mut parts = field.splitn(2, |&byte| byte == b'.');
    let mut time = whole_number(parts.next()?)?;
    if !parts.all(|fraction| fraction.iter().all(u8::is_ascii_digit)) {
        return None;
    }
    if format == Format::Msr {
        time /= WINDOWS_TICKS_PER_SECOND;
        time = time.checked_sub(WINDOWS_EPOCH_SECONDS).unwrap_or(time);
    }
    time.try_into().ok()
}

/// Whether an operation is anything but a read.
fn writes(op: &[u8]) -> Option<bool> {
    let op = str::from_utf8(op).ok()?.to_ascii_lowercase();
    match op.as_str() {
        "r" | "read" | "get" | "gets" => Some(false),
        "w" | "write" | "put" | "set" | "add" | "replace" | "cas" | "append" | "prepend"
        | "delete" | "incr" | "decr" => Some(true),
        code => scsi_writes(u16::from_str_radix(code.trim_start_matches("0x"), 16).ok()?),
    }
}

impl<'a> Text<'a> {
    pub(super) fn new(
        input: Input<'a>,
        splitter: Splitter,
        options: &ReadOptions,
        notes: &mut Vec<String>,
    ) -> Result<Self, Error> {
        let (mut text, mut start) = (downstack_text::decoded(input), Vec::new());
        let lines = |start: &[u8], end| start.iter().filter(|&&byte| byte == end).count() as u64;
        // An error here comes again in its place, unless `--limit` ends the reading before it.
        let (is_whole, failure) = loop {
            let more = SAMPLE_BYTES.max(start.len());
            match text.by_ref().take(more as u64).read_to_end(&mut start) {
                Ok(len) if len < more => break (true, None),
                Err(error) => break (false, Some(error)),
                Ok(_) => {}
            }
            let found = lines(&start, b'\n').max(lines(&start, b'\r'));
            if found > options.skip_lines.saturating_add(SAMPLE_LINES_MIN)
                || start.len() >= LONG_SAMPLE_BYTES
            {
                break (false, None);
            }
        };
        let newline = downstack_text::newline(&start);
        // Excel's way of naming the delimiter.
        let separator = match start[..] {
            [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] => Some(delimiter),
            _ => None,
        };
        let skip_lines = options.skip_lines.max(separator.is_some().into());
        if !is_whole && failure.is_none() && lines(&start, newline) < skip_lines {
            return Err(Error::Range("--skip-lines can pass over at most 64 MiB".into()));
        }
        let skipped = start.split_inclusive(|&byte| byte == newline).take(skip_lines as usize);
        start.drain(..skipped.map(<[u8]>::len).sum::<usize>());
        let first_line = skip_lines.min(LONG_SAMPLE_BYTES as u64) + 1;
        let layout = Sample { bytes: &start, is_whole, first_line, separator }
            .layout(newline, options, notes)?;
        if matches!(layout.roles.target, Target::Block { .. }) {
            notes.extend(splitter.note());
        }
        let input = replayed(start, failure, text);
        let records =
            Records::new(BufReader::with_capacity(BUFFER_BYTES, input), layout.dialect, first_line);
        let (record, inspector, volumes) = Default::default();
        Ok(Self {
            records,
            record,
            layout,
            inspector,
            splitter,
            volumes,
            kinds: [0; 2],
            failure: None,
        })
    }

    pub(super) fn format(&self) -> Format {
        self.layout.format
    }

    fn next(&mut self, notes: &mut Vec<String>) -> Result<Option<Request>, Error> {
        while self.records.next(&mut self.record).map_err(Error::split)? {
            if self.inspector.is_request(&self.record, &self.layout, notes)? {
                let line = self.record.line;
                return self.request(notes).map(Some).map_err(|problem| Error::line(line, problem));
            }
        }
        self.inspector.finish().map(|()| None)
    }

    fn request(&mut self, notes: &mut Vec<String>) -> Result<Request, String> {
        let volume = self.volume()?;
        let (row, roles) = (&self.record, &self.layout.roles);
        // What follows a Twitter key is counted from the row's end.
        let extra = row.filled_len().saturating_sub(self.layout.width);
        let field = |at: usize| row.field(if at > 1 { at + extra } else { at });
        let number = |at: usize| {
            whole_number(field(at)).ok_or_else(|| {
                format!("column {} has {}, which is not a whole number", at + 1, quoted(field(at)))
            })
        };
        let object_bytes = || whole_number(field(roles.size?))?.try_into().ok();
        let mut object = |id: &[u8]| {
            let key = key_of(volume, id).ok_or("this row has no id")?;
            let kind = usize::from(key.file & HASHED != 0);
            if self.kinds[kind] == 0 && self.kinds[1 - kind] > 0 {
                notes.push(format!("some ids are plain numbers and some are not, from {} on line {}; all are compared as text", quoted(id), row.line));
            }
            self.kinds[kind] += 1;
            Ok::<_, String>(Request {
                object_bytes: object_bytes().unwrap_or(0),
                ..Request::page(key)
            })
        };
        let mut request = match roles.target {
            Target::Id(at) => object(row.field(at))?,
            Target::TwitterKey if extra == 0 => object(row.field(1))?,
            Target::TwitterKey => object(
                &Vec::from_iter((1..=1 + extra).map(|at| row.field(at)))
                    .join(&self.layout.dialect.delimiter),
            )?,
            Target::Run => Request::run(Key { file: 0, page: number(0)? }, number(1)?)?,
            Target::Block { offset, unit } => {
                let bytes = roles.size.map_or(Ok(0), number)?;
                self.splitter.request(volume, number(offset)?, unit, bytes)?
            }
        };
        if let Some(at) = roles.op {
            request.is_write = writes(field(at)).ok_or_else(|| {
                format!(
                    "column {} has {}, which is neither a read nor a write",
                    at + 1,
                    quoted(field(at))
                )
            })?;
        }
        if let Some(at) = roles.class {
            request.class = class_of(field(at)).ok_or_else(|| {
                format!(
                    "column {} has {}, and a class is from 0 to {}",
                    at + 1,
                    quoted(field(at)),
                    Class::MAX
                )
            })?;
        }
        let seconds = roles.seconds.and_then(|at| seconds_of(field(at), self.layout.format));
        Ok(Request { seconds: seconds.unwrap_or(0), ..request })
    }

    /// Volumes are numbered as they appear.
    fn volume(&mut self) -> Result<u32, String> {
        let names = self.layout.roles.volumes.iter().map(|&at| self.record.field(at));
        if names.len() == 0 {
            return Ok(0);
        }
        let hash = names.fold(0, |hash: u128, name| hash ^ xxh3_128_with_seed(name, hash as u64));
        let next = self.volumes.len();
        match *self.volumes.entry(hash).or_insert(next as u32) {
            number if (number as usize) < VOLUMES_MAX => Ok(number),
            _ => {
                Err(format!("there are more than {VOLUMES_MAX} volumes; is --volume-column right?"))
            }
        }
    }
}

/// A number stands for itself only if it is written the one usual way, so `7` and `007` differ.
/// Anything else is hashed to 95 bits: in a trillion ids, the odds of a collision are 1 in 80,000.
fn key_of(volume: u32, id: &[u8]) -> Option<Key> {
    let id = id.trim_ascii();
    match whole_number(id).filter(|_| id.len() == 1 || id[0] != b'0') {
        Some(page) => Some(Key { file: volume, page }),
        None if id.is_empty() => None,
        None => {
            let hash = xxh3_128_with_seed(id, volume.into());
            Some(Key { file: (hash >> 64) as u32 | HASHED, page: hash as u64 })
        }
    }
}

impl Source for Text<'_> {
    fn read(&mut self, requests: &mut Vec<Request>, notes: &mut Vec<String>) -> Result<(), Error> {
        while requests.len() < BATCH && self.failure.is_none() {
            match self.next(notes) {
                Ok(Some(request)) => requests.push(request),
                Ok(None) => break,
                Err(error) => self.failure = Some(error),
            }
        }
        if requests.is_empty() { self.failure.take().map_or(Ok(()), Err) } else { Ok(()) }
    }
}
