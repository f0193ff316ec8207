//! The entries of a block.

use downstack_pushdown::sst::{TRAILER_BYTES, layout};

use super::Unusable;

const MALFORMED: Unusable = Unusable::Damaged("a block is malformed");
const HAS_HASH_TABLE: u32 = 1 << 31;
const HAS_UNIFORM_KEYS: u32 = 1 << 29;
const COUNT_MASK: u32 = (1 << 28) - 1;

/// Where a block is. Its trailer follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Handle {
    pub(crate) offset: u64,
    pub(crate) size: u32,
}

impl Handle {
    /// Takes one from the front of `bytes`.
    pub(crate) fn take(bytes: &mut &[u8]) -> Result<Self, Unusable> {
        let (offset, size) = varint(bytes).zip(varint(bytes)).ok_or(MALFORMED)?;
        Ok(Self { offset, size: size.try_into().map_err(|_| MALFORMED)? })
    }

    /// Its length with the trailer.
    pub(crate) fn len(self) -> u32 {
        self.size.saturating_add(TRAILER_BYTES)
    }
}

/// Takes a number from the front of `bytes`.
pub(super) fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let len = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    let own = bytes.split_off(..len)?;
    Some(own.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

fn take<'a>(bytes: &mut &'a [u8], len: Option<u64>) -> Result<&'a [u8], Unusable> {
    len.and_then(|len| bytes.split_off(..usize::try_from(len).ok()?)).ok_or(MALFORMED)
}

/// A key without its sequence number and type.
pub(crate) fn user_key(key: &[u8]) -> Result<&[u8], Unusable> {
    Ok(key.split_last_chunk::<8>().ok_or(MALFORMED)?.0)
}

/// The block without its restart points and what follows them.
fn body(block: &[u8]) -> Result<&[u8], Unusable> {
    let (mut rest, footer) = block.split_last_chunk().ok_or(MALFORMED)?;
    let footer = u32::from_le_bytes(*footer);
    if footer & !(COUNT_MASK | HAS_HASH_TABLE | HAS_UNIFORM_KEYS) != 0 {
        return Err(Unusable::Unsupported("a new layout of blocks"));
    }
    let mut tail = 4 * (footer & COUNT_MASK) as usize;
    if footer & HAS_HASH_TABLE != 0 {
        let buckets;
        (rest, buckets) = rest.split_last_chunk().ok_or(MALFORMED)?;
        tail += usize::from(u16::from_le_bytes(*buckets));
    }
    Ok(&rest[..rest.len().checked_sub(tail).ok_or(MALFORMED)?])
}

/// Calls `visit` with each key, how much of it is shared, the value's length if entries have one,
/// and the bytes from the value on, from which it takes the value.
fn walk<'a>(
    block: &'a [u8],
    has_lengths: bool,
    mut visit: impl FnMut(&[u8], u64, Option<u64>, &mut &'a [u8]) -> Result<(), Unusable>,
) -> Result<(), Unusable> {
    let (mut rest, mut key) = (body(block)?, Vec::new());
    while !rest.is_empty() {
        let shared = varint(&mut rest).filter(|&it| it <= key.len() as u64).ok_or(MALFORMED)?;
        let own = varint(&mut rest);
        let value_len = has_lengths.then(|| varint(&mut rest).ok_or(MALFORMED)).transpose()?;
        key.truncate(shared as usize);
        key.extend_from_slice(take(&mut rest, own)?);
        visit(&key, shared, value_len, &mut rest)?;
    }
    Ok(())
}

/// Calls `visit` with each key and value of a block that is not an index.
pub(crate) fn entries<'a>(
    block: &'a [u8],
    mut visit: impl FnMut(&[u8], &'a [u8]) -> Result<(), Unusable>,
) -> Result<(), Unusable> {
    walk(block, true, |key, _, len, rest| visit(key, take(rest, len)?))
}

/// Calls `visit` with each user key and handle of an index that has these bits of [`layout`].
pub(super) fn handles(
    block: &[u8],
    bits: u8,
    mut visit: impl FnMut(&[u8], Handle) -> Result<(), Unusable>,
) -> Result<(), Unusable> {
    let mut last = Handle::default();
    walk(block, bits & layout::DELTAS == 0, |key, shared, len, rest| {
        last = match (len, shared) {
            (Some(_), _) => Handle::take(&mut take(rest, len)?)?,
            (None, 0) => Handle::take(rest)?,
            (None, _) => {
                let zigzag = varint(rest).ok_or(MALFORMED)?;
                let change = (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64);
                let size = change.checked_add(last.size.into()).and_then(|it| it.try_into().ok());
                let offset = last.offset.checked_add(last.len().into());
                Handle { offset: offset.ok_or(MALFORMED)?, size: size.ok_or(MALFORMED)? }
            }
        };
        if len.is_none() && bits & layout::FIRST_KEYS != 0 {
            let first_key_len = varint(rest);
            take(rest, first_key_len)?;
        }
        visit(if bits & layout::USER_KEYS == 0 { user_key(key)? } else { key }, last)
    })
}
