//! Finds the fields that the probes read, in the running kernel's BTF.

use anyhow::{Context, Result, anyhow, ensure};
use btfparse::{ErrorKind, Integer32Value, Offset, Readable, TypeInformation, TypeVariant};
use downstack_probes::abi::Layout;
use rustc_hash::FxHashMap;

const POINTER_BYTES: u32 = 8;
const LIST_HEAD_BYTES: u32 = 16;

/// Offsets that lead from a memory cgroup to its relatives and to its lists of folios.
pub(super) struct Tree {
    pub(super) probes: Layout,
    pub(super) css_children: u32,
    pub(super) css_sibling: u32,
    /// Of a `mem_cgroup`'s array of pointers, one for each NUMA node.
    pub(super) memcg_nodes: u32,
    /// Of each list that can hold files' folios, in what those point to. Colder lists come first.
    pub(super) node_lists: Vec<u32>,
}

impl Tree {
    pub(super) fn find(btf: &[u8]) -> Result<Self> {
        let parsed =
            TypeInformation::new(&Bytes(btf)).map_err(|error| anyhow!("{}", error.message()))?;
        let types = Types::new(&parsed);
        let at = |name, path| types.offset(name, path);
        ensure!(types.size("folio", "lru")? == LIST_HEAD_BYTES, "it is not a 64-bit kernel");
        // Folios went over to `obj_cgroup` in the change that added this member.
        let has_objcg = at("mem_cgroup_per_node", "objcg").is_ok();
        let probes = Layout {
            folio_flags: at("folio", "flags")?,
            folio_lru: at("folio", "lru")?,
            folio_mapping: at("folio", "mapping")?,
            folio_index: at("folio", "index")?,
            folio_memcg_data: at("folio", "memcg_data")?,
            folio_order: at("folio", "_flags_1")?,
            head_bit: types.constant("pageflags", "PG_head")?,
            objcg_memcg: if has_objcg { at("obj_cgroup", "memcg")? } else { 0 },
            memcg_css: at("mem_cgroup", "css")?,
            css_cgroup: at("cgroup_subsys_state", "cgroup")?,
            css_parent: at("cgroup_subsys_state", "parent")?,
            cgroup_node: at("cgroup", "kn")?,
            node_id: at("kernfs_node", "id")?,
            mapping_host: at("address_space", "host")?,
            inode_mode: at("inode", "i_mode")?,
            inode_number: at("inode", "i_ino")?,
            inode_generation: at("inode", "i_generation")?,
            inode_size: at("inode", "i_size")?,
            inode_super: at("inode", "i_sb")?,
            inode_lock_owner: at("inode", "i_rwsem.owner")
                .or_else(|_| at("inode", "i_rwsem.rwbase.rtmutex.owner"))?,
            super_device: at("super_block", "s_dev")?,
            task_flags: at("task_struct", "flags")?,
            task_id: at("task_struct", "pid")?,
            task_name: at("task_struct", "comm")?,
            task_cgroups: at("task_struct", "cgroups")?,
            cgroups_memory: at("css_set", "subsys")?
                + POINTER_BYTES * types.constant("cgroup_subsys_id", "memory_cgrp_id")?,
            page_shift: super::page_shift(),
        };
        Ok(Self {
            probes,
            css_children: at("cgroup_subsys_state", "children")?,
            css_sibling: at("cgroup_subsys_state", "sibling")?,
            memcg_nodes: at("mem_cgroup", "nodeinfo")?,
            node_lists: file_lists(&types)?,
        })
    }
}

fn file_lists(types: &Types<'_>) -> Result<Vec<u32>> {
    const NODE: &str = "mem_cgroup_per_node";
    /// With the multi-generational LRU: by generation, then anonymous or file, then zone.
    const GENERATIONS: &str = "lruvec.lrugen.folios";
    let mut lists = Vec::new();
    for name in ["LRU_INACTIVE_FILE", "LRU_ACTIVE_FILE"] {
        let index = types.constant("lru_list", name)?;
        lists.push(types.offset(NODE, "lruvec.lists")? + LIST_HEAD_BYTES * index);
    }
    let file_zones = |generation| {
        let path = format!("{GENERATIONS}[{generation}][1]");
        Some((types.offset(NODE, &path).ok()?, types.size(NODE, &path).ok()?))
    };
    if let Ok(start) = types.offset(NODE, GENERATIONS) {
        let nested: Vec<_> = (0..).map_while(file_zones).collect();
        // Some compilers describe the array as a flat one. Anonymous folios are then passed over.
        let flat = [(start, types.size(NODE, GENERATIONS)?)];
        for &(start, bytes) in if nested.is_empty() { &flat[..] } else { &nested } {
            lists.extend((start..start + bytes).step_by(LIST_HEAD_BYTES as usize));
        }
    }
    Ok(lists)
}

struct Types<'a> {
    all: &'a TypeInformation,
    /// Structures and enumerations. A function or a variable may have the same name as one.
    named: FxHashMap<&'a str, u32>,
}

impl<'a> Types<'a> {
    fn new(all: &'a TypeInformation) -> Self {
        let named = all.get().iter().rev().filter_map(|(&id, found)| match found {
            TypeVariant::Struct(it) => Some((it.name().as_deref()?, id)),
            TypeVariant::Enum(it) => Some((it.name().as_deref()?, id)),
            _ => None,
        });
        Self { all, named: named.collect() }
    }

    fn member(&self, name: &str, path: &str) -> Result<(u32, u32)> {
        match self.named.get(name).map(|&id| self.all.offset_of(id, path)) {
            Some(Ok((id, Offset::ByteOffset(offset)))) => Ok((id, offset)),
            _ => Err(anyhow!("it has no {name}.{path}")),
        }
    }

    fn offset(&self, name: &str, path: &str) -> Result<u32> {
        Ok(self.member(name, path)?.1)
    }

    fn size(&self, name: &str, path: &str) -> Result<u32> {
        let size = self.all.size_of(self.member(name, path)?.0);
        Ok(size.map_err(|error| anyhow!("{}", error.message()))?.try_into()?)
    }

    fn constant(&self, name: &str, constant: &str) -> Result<u32> {
        let value = match self.named.get(name).and_then(|id| self.all.get().get(id)) {
            Some(TypeVariant::Enum(it)) => {
                it.named_value_list().iter().find(|it| it.name == constant)
            }
            _ => None,
        };
        match value.with_context(|| format!("it has no {constant}"))?.value {
            Integer32Value::Signed(value) => Ok(value.try_into()?),
            Integer32Value::Unsigned(value) => Ok(value),
        }
    }
}

struct Bytes<'a>(&'a [u8]);

impl Readable for Bytes<'_> {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let bytes = self.0.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        let short = || btfparse::Error::new(ErrorKind::InvalidOffset, "its BTF is cut short");
        buffer.copy_from_slice(bytes.ok_or_else(short)?);
        Ok(())
    }
}
