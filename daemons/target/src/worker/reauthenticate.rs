//! Authentication on an I/O queue that is already in use.

use downstack_nvme::auth::Failure;
use downstack_nvme::controller::{Pending, Transfer};
use downstack_nvme::{Command, Status};

use super::Context;
use super::connection::Connection;
use crate::driver::Driver;

impl Connection {
    /// Linux authenticates every queue again when it is given a new secret.
    #[cold]
    pub(super) fn reauthenticate<D: Driver>(
        &mut self,
        pending: Pending,
        command: Command,
        transfer: Transfer<'_>,
        cx: &mut Context<D>,
    ) {
        let (data, room) = match transfer {
            Transfer::Here(data) => (data, 0),
            Transfer::ToHost(room) => (&[][..], room as usize),
            Transfer::AtHost(_) => {
                return self.complete(pending, command, Status::SGL_TYPE_INVALID);
            }
        };
        let controller = &self.membership.controller;
        let (answer, outcome) = self.authenticator.handle(
            &controller.peer,
            &controller.subsystem,
            &command,
            data,
            room,
            cx.now,
        );
        answer.send(pending, &mut self.queue, &mut self.outbox.bytes);
        if outcome == Some(Err(Failure::Mismatch)) {
            self.linger(cx);
        }
    }
}
