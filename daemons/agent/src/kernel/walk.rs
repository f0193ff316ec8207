//! Lists the folios that a cgroup has, by following the kernel's own LRU lists.
//!
//! Nothing is locked. A walk may miss a folio that moves, or come upon one twice, and every read
//! goes through a helper that survives a bad address.

use anyhow::{Context, Result, ensure};
use downstack_probes::abi::{DEPTH_MAX, Record, WALK_RECORDS};

use super::Probes;

/// The kernel has no more memory cgroups than this, the dying included.
const CGROUPS_MAX: usize = 1 << 16;
const ANCESTORS_MAX: usize = 1024;
/// How often a list is begun, if the walk keeps losing it.
const TRIES_MAX: u32 = 4;
/// Where `prev` is in a `list_head`.
const LIST_PREV: u32 = 8;

struct List {
    css: u64,
    head: u64,
    /// 0 before it is begun.
    cursor: u64,
    tries: u32,
}

pub(crate) struct Walk {
    /// The last is being walked.
    lists: Vec<List>,
    runs_left: u64,
    is_whole: bool,
    has_stayed_on_a_list: bool,
}

pub(crate) enum Progress {
    More,
    Done { is_whole: bool },
}

impl Walk {
    /// Covers the cgroup with this id, which has about `pages`, and those beneath it that are not
    /// watched themselves.
    pub(crate) fn start(probes: &Probes, cgroup: u64, pages: u64) -> Result<Self> {
        let (tree, nodes) = (&probes.tree, numa_nodes());
        let mut lists = Vec::new();
        let mut pending = vec![(probes.find(cgroup)?, 0)];
        for _ in 0..CGROUPS_MAX {
            let Some((css, depth)) = pending.pop() else { break };
            let memcg = css.wrapping_sub(tree.probes.memcg_css.into());
            for node in &nodes {
                let node = probes.peek(memcg, tree.memcg_nodes + 8 * node)?;
                let heads = tree.node_lists.iter().map(|&at| node.wrapping_add(at.into()));
                for head in heads.filter(|_| node != 0) {
                    if probes.peek(head, LIST_PREV)? != head {
                        lists.push(List { css, head, cursor: 0, tries: 0 });
                    }
                }
            }
            for child in probes.children(css)?.into_iter().filter(|_| depth < DEPTH_MAX) {
                if !probes.is_watched(probes.id(child)?) {
                    pending.push((child, depth + 1));
                }
            }
        }
        lists.reverse();
        let runs = pages / WALK_RECORDS as u64 + lists.len() as u64;
        let (runs_left, has_stayed_on_a_list) = (2 * runs * u64::from(TRIES_MAX), lists.is_empty());
        Ok(Self { lists, runs_left, is_whole: true, has_stayed_on_a_list })
    }

    /// Adds the next few hundred folios to `found`.
    pub(crate) fn step(&mut self, probes: &Probes, found: &mut Vec<Record>) -> Result<Progress> {
        let Some(list) = self.lists.last_mut().filter(|_| self.runs_left > 0) else {
            // The probes find a folio's cgroup in the same way, and would silently see nothing.
            ensure!(
                self.has_stayed_on_a_list,
                "the probes cannot tell whose a folio is on this kernel"
            );
            return Ok(Progress::Done { is_whole: self.is_whole && self.lists.is_empty() });
        };
        if list.cursor == 0 {
            (list.cursor, list.tries) = (probes.peek(list.head, LIST_PREV)?, list.tries + 1);
        }
        let walk = &probes.board().walk;
        walk.list.set(list.head);
        walk.css.set(list.css);
        walk.cursor.set(list.cursor);
        walk.found.set(0);
        probes.run("walk", 0)?;
        found.extend(walk.records.iter().take(walk.found.get() as usize).map(|cell| cell.get()));
        (list.cursor, self.runs_left) = (walk.cursor.get(), self.runs_left - 1);
        self.has_stayed_on_a_list |= list.cursor != 0 || walk.found.get() > 0;
        let gives_up = list.cursor == 0 && list.tries == TRIES_MAX;
        if gives_up || list.cursor == list.head {
            self.is_whole &= !gives_up;
            self.lists.pop();
        }
        Ok(Progress::More)
    }
}

/// Addresses here are those of a memory cgroup's `cgroup_subsys_state`.
impl Probes {
    fn peek(&self, base: u64, offset: u32) -> Result<u64> {
        self.run("peek", base.wrapping_add(offset.into()))?;
        Ok(self.board().peeked.get())
    }

    fn id(&self, css: u64) -> Result<u64> {
        let at = &self.tree.probes;
        let step = |base, offset| if base == 0 { Ok(0) } else { self.peek(base, offset) };
        [at.css_cgroup, at.cgroup_node, at.node_id].into_iter().try_fold(css, step)
    }

    fn children(&self, css: u64) -> Result<Vec<u64>> {
        let head = css.wrapping_add(self.tree.css_children.into());
        let (mut children, mut link) = (Vec::new(), self.peek(head, 0)?);
        while link != head && link != 0 && children.len() < CGROUPS_MAX {
            children.push(link.wrapping_sub(self.tree.css_sibling.into()));
            link = self.peek(link, 0)?;
        }
        Ok(children)
    }

    /// Searches beneath the agent's own cgroup, and then ever further up.
    fn find(&self, cgroup: u64) -> Result<u64> {
        let (mut top, mut searched, mut visits) = (self.peek(0, 0)?, 0, 0..CGROUPS_MAX);
        let mut search = |top, searched| {
            let mut pending = vec![top];
            while let Some(css) = pending.pop().filter(|_| visits.next().is_some()) {
                if self.id(css)? == cgroup {
                    return anyhow::Ok(Some(css));
                }
                pending.extend(self.children(css)?.into_iter().filter(|&it| it != searched));
            }
            Ok(None)
        };
        let mut found = None;
        for _ in 0..ANCESTORS_MAX {
            found = search(top, searched)?;
            (top, searched) = (self.peek(top, self.tree.probes.css_parent)?, top);
            if found.is_some() || top == 0 {
                break;
            }
        }
        found.context("the kernel has no such memory cgroup")
    }
}

fn numa_nodes() -> Vec<u32> {
    let entries = std::fs::read_dir("/sys/devices/system/node").into_iter().flatten().flatten();
    let number = |name: std::ffi::OsString| name.to_str()?.strip_prefix("node")?.parse().ok();
    let nodes: Vec<u32> = entries.filter_map(|entry| number(entry.file_name())).collect();
    if nodes.is_empty() { vec![0] } else { nodes }
}
