//! Looks up members and constants in BTF, whose format is in the kernel's `Documentation/bpf/btf.rst`.
//!
//! aya does not expose a structure's members. btfparse does, by copying every type and name, which
//! takes a quarter of a second and 60 MiB. This reads them where they lie.

use rustc_hash::FxHashMap;
use zerocopy::{FromBytes, Immutable, KnownLayout};

const MAGIC: u16 = 0xeb9f;
const NESTING_MAX: usize = 16;

mod kind {
    pub(super) const INT: u32 = 1;
    pub(super) const ARRAY: u32 = 3;
    pub(super) const STRUCT: u32 = 4;
    pub(super) const UNION: u32 = 5;
    pub(super) const ENUM: u32 = 6;
    pub(super) const TYPEDEF: u32 = 8;
    pub(super) const RESTRICT: u32 = 11;
    pub(super) const FUNC_PROTO: u32 = 13;
    pub(super) const VAR: u32 = 14;
    pub(super) const DATASEC: u32 = 15;
    pub(super) const DECL_TAG: u32 = 17;
    pub(super) const TYPE_TAG: u32 = 18;
    pub(super) const ENUM64: u32 = 19;
}

#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    magic: u16,
    version_and_flags: u16,
    len: u32,
    types: [u32; 2],
    strings: [u32; 2],
}

#[derive(Clone, Copy)]
struct Type<'a> {
    kind: u32,
    /// Its size, or the type that it refers to.
    word: u32,
    /// What follows it: members, constants or an array's shape.
    rest: &'a [u8],
}

pub(super) struct Btf<'a> {
    /// Id 1 is the first.
    types: Vec<Type<'a>>,
    strings: &'a [u8],
    /// Structures, enumerations and typedefs, by kind and name.
    named: FxHashMap<(u32, &'a [u8]), Type<'a>>,
}

/// Where something lies in a structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Member {
    pub(super) offset: u32,
    id: u32,
}

fn words<const N: usize>(bytes: &[u8]) -> impl Iterator<Item = [u32; N]> {
    bytes.chunks(4 * N).filter_map(|chunk| FromBytes::read_from_bytes(chunk).ok())
}

impl<'a> Btf<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header = Header::read_from_prefix(bytes).ok().filter(|it| it.0.magic == MAGIC)?.0;
        let section = |[start, len]: [u32; 2]| {
            bytes.get(header.len as usize + start as usize..)?.get(..len as usize)
        };
        let (mut left, strings) = (section(header.types)?, section(header.strings)?);
        let mut btf = Self { types: Vec::new(), strings, named: FxHashMap::default() };
        while let Ok(([name, info, word], after)) = <[u32; 3]>::read_from_prefix(left) {
            let (kind, count) = (info >> 24 & 0x1f, info as usize & 0xffff);
            let len = match kind {
                kind::INT | kind::VAR | kind::DECL_TAG => 4,
                kind::ARRAY => 12,
                kind::STRUCT | kind::UNION | kind::DATASEC | kind::ENUM64 => 12 * count,
                kind::ENUM | kind::FUNC_PROTO => 8 * count,
                ..=kind::TYPE_TAG => 0,
                _ => return None,
            };
            let rest;
            (rest, left) = after.split_at_checked(len)?;
            btf.types.push(Type { kind, word, rest });
            if matches!(kind, kind::STRUCT | kind::ENUM | kind::TYPEDEF) {
                btf.named.entry((kind, btf.string(name))).or_insert(Type { kind, word, rest });
            }
        }
        Some(btf)
    }

    pub(super) fn has_typedef(&self, name: &str) -> bool {
        self.named.contains_key(&(kind::TYPEDEF, name.as_bytes()))
    }

    /// `path` has a dot between the names of nested members.
    pub(super) fn member(&self, structure: &str, path: &str) -> Option<Member> {
        let mut names = path.split('.');
        let outer = *self.named.get(&(kind::STRUCT, structure.as_bytes()))?;
        names.next().and_then(|name| self.find(outer, name, 0)).and_then(|first| {
            names.try_fold(first, |outer, name| {
                let inner = self.find(self.resolve(outer.id)?, name, 0)?;
                Some(Member { offset: outer.offset + inner.offset, ..inner })
            })
        })
    }

    /// The size of a structure, or of an array of them.
    pub(super) fn size(&self, member: Member) -> Option<u32> {
        let (mut found, mut count) = (self.resolve(member.id)?, 1u32);
        for _ in 0..NESTING_MAX {
            let (kind::ARRAY, Some([element, _, len])) = (found.kind, words(found.rest).next())
            else {
                break;
            };
            (found, count) = (self.resolve(element)?, count.checked_mul(len)?);
        }
        found.word.checked_mul(count).filter(|_| found.kind == kind::STRUCT)
    }

    pub(super) fn constant(&self, enumeration: &str, name: &str) -> Option<u32> {
        let mut constants = words(self.named.get(&(kind::ENUM, enumeration.as_bytes()))?.rest);
        constants.find(|&[known, _]| self.string(known) == name.as_bytes()).map(|[_, value]| value)
    }

    /// It looks inside members that have no name, as C does.
    fn find(&self, outer: Type<'_>, name: &str, depth: usize) -> Option<Member> {
        if !matches!(outer.kind, kind::STRUCT | kind::UNION) || depth == NESTING_MAX {
            return None;
        }
        words(outer.rest).find_map(|[known, id, bits]| {
            // A bit field's width is in the top byte.
            let offset = (bits & 0xff_ffff) / 8;
            match self.string(known) {
                [] => self
                    .find(self.resolve(id)?, name, depth + 1)
                    .map(|it| Member { offset: offset + it.offset, ..it }),
                known => (known == name.as_bytes()).then_some(Member { offset, id }),
            }
        })
    }

    /// The type beneath any typedefs and qualifiers.
    fn resolve(&self, id: u32) -> Option<Type<'a>> {
        let get = |id: u32| self.types.get(id.checked_sub(1)? as usize).copied();
        let mut chain = std::iter::successors(get(id), |it| get(it.word)).take(NESTING_MAX);
        chain.find(|it| !matches!(it.kind, kind::TYPEDEF..=kind::RESTRICT | kind::TYPE_TAG))
    }

    fn string(&self, offset: u32) -> &'a [u8] {
        let rest = self.strings.get(offset as usize..).unwrap_or_default();
        rest.split(|&byte| byte == 0).next().unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use object::{Object, ObjectSection};

    use super::*;

    #[test]
    fn agrees_with_the_compiler_and_survives_being_cut() {
        let object = object::File::parse(downstack_objects::PROBES).unwrap();
        let bytes = object.section_by_name(".BTF").unwrap().data().unwrap();
        let btf = Btf::parse(bytes).unwrap();
        let offset = |path| btf.member("Layout", path).map(|it| it.offset as usize);
        let wanted = std::mem::offset_of!(downstack_probes::abi::Layout, task_name);
        assert_eq!(
            [offset("task_name"), offset("task"), offset("task_name.x")],
            [Some(wanted), None, None]
        );
        assert!((0..bytes.len()).step_by(7).all(|len| Btf::parse(&bytes[..len]).is_none()));
    }
}
