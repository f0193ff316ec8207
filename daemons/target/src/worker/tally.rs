//! A connection's completions in one turn. They are counted at its end, so the clock is read once,
//! and commands that are alike and came together cost one addition.

use std::rc::Rc;
use std::time::Instant;

use downstack_nvme::Command;

use super::task::{LocalView, Task};
use crate::meters::Kind;

#[derive(Default)]
pub(super) struct Tally(Vec<Entry>);

struct Entry {
    view: LocalView,
    alike: (usize, Kind, Instant),
    count: usize,
    errors: usize,
}

impl Tally {
    #[inline]
    pub(super) fn note(&mut self, task: &Task, is_success: bool) {
        self.add(
            &task.view,
            (task.namespace, Kind::of(task.command.opcode()), task.arrived),
            is_success,
        );
    }

    /// For a command that never became a task. It is not counted if its namespace does not exist.
    #[cold]
    pub(super) fn note_refused(&mut self, view: &LocalView, command: &Command, now: Instant) {
        if let Some(namespace) = view.position(command.nsid()) {
            self.add(view, (namespace, Kind::of(command.opcode()), now), false);
        }
    }

    #[inline]
    fn add(&mut self, view: &LocalView, alike: (usize, Kind, Instant), is_success: bool) {
        let errors = usize::from(!is_success);
        match self.0.last_mut() {
            Some(last) if last.alike == alike && Rc::ptr_eq(&last.view, view) => {
                (last.count, last.errors) = (last.count + 1, last.errors + errors);
            }
            _ => self.0.push(Entry { view: Rc::clone(view), alike, count: 1, errors }),
        }
    }

    #[inline]
    pub(super) fn count(&mut self, worker: usize, clock: impl FnOnce() -> Instant) {
        if self.0.is_empty() {
            return;
        }
        let now = clock();
        for Entry { view, alike: (namespace, kind, arrived), count, errors } in self.0.drain(..) {
            let meter = &view.namespaces[namespace].disk.counters(worker).commands[kind as usize];
            meter.latency.add(now.saturating_duration_since(arrived).as_nanos() as u64, count);
            meter.errors.add(errors);
        }
    }
}
