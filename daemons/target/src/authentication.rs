//! Authentication Send and Receive on one connection.

use std::time::Instant;

use downstack_nvme::auth::{Entropy, Failure, Group, MESSAGE_BYTES_MAX, Parties, Verifier};
use downstack_nvme::fabrics::Fabrics;
use downstack_nvme::{Command, Status};

use crate::answer::Answer;
use crate::controller::Peer;
use crate::limits::REAUTHENTICATION_INTERVAL_MIN;
use crate::subsystem::Subsystem;

/// Runs one transaction at a time, each with the secrets that are configured when it starts.
#[derive(Default)]
pub(crate) struct Authenticator {
    verifier: Option<Box<Verifier>>,
    last_started: Option<Instant>,
    /// Stands in for the configured group.
    group: Option<Group>,
}

impl Authenticator {
    /// For an I/O queue, which has authenticated already and gains nothing by doing so again. It
    /// leaves out the Diffie-Hellman exchange, which would hold up every host on the worker.
    pub(crate) fn for_worker() -> Self {
        Self { group: Some(Group::Null), ..Self::default() }
    }

    /// Answers a fabrics command. If that ends a transaction, also says how.
    pub(crate) fn handle(
        &mut self,
        peer: &Peer,
        subsystem: &Subsystem,
        command: &Command,
        data: &[u8],
        room: usize,
        now: Instant,
    ) -> (Answer, Option<Result<(), Failure>>) {
        let parsed = Fabrics::parse(command);
        if matches!(parsed, Some(Fabrics::AuthSend(_))) && self.verifier.is_none() {
            if self.last_started.is_some_and(|last| now < last + REAUTHENTICATION_INTERVAL_MIN) {
                return (Answer::Error(Status::COMMAND_SEQUENCE_ERROR), None);
            }
            (self.verifier, self.last_started) = (start(peer, subsystem, self.group), Some(now));
        }
        let answer = match (parsed, &mut self.verifier) {
            (Some(Fabrics::AuthSend(len)), Some(verifier)) if len as usize == data.len() => {
                verifier.take_message(data);
                Answer::DONE
            }
            (Some(Fabrics::AuthReceive(len)), Some(verifier)) if len <= 16 * MESSAGE_BYTES_MAX => {
                Answer::sized(verifier.next_message(), len.into(), room)
            }
            (Some(Fabrics::AuthSend(_) | Fabrics::AuthReceive(_)), Some(_)) => {
                Answer::Error(Status::SGL_LENGTH_INVALID)
            }
            (Some(Fabrics::Connect(_) | Fabrics::AuthReceive(_)), _) => {
                Answer::Error(Status::COMMAND_SEQUENCE_ERROR)
            }
            _ => Answer::Error(Status::INVALID_FIELD),
        };
        let outcome = self.verifier.as_ref().and_then(|verifier| verifier.outcome());
        if let Some(Err(why)) = outcome {
            tracing::warn!(host = %peer.host, subsystem = %subsystem.nqn, "authentication failed: {why}");
        }
        self.verifier.take_if(|_| outcome.is_some());
        (answer, outcome)
    }
}

/// `None` if the host has no secret.
fn start(peer: &Peer, subsystem: &Subsystem, group: Option<Group>) -> Option<Box<Verifier>> {
    let settings = subsystem.settings();
    let host = settings.host(&peer.host)?;
    let parties = Parties {
        host: peer.host.clone(),
        subsystem: subsystem.nqn.clone(),
        host_secret: host.secret.clone()?,
        controller_secret: host.controller_secret.clone(),
    };
    let mut entropy = Entropy([0; _]);
    getrandom::fill(&mut entropy.0).ok()?;
    Some(Box::new(Verifier::new(parties, host.hash, group.unwrap_or(host.dh_group), entropy)))
}
