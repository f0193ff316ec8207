//! From a new socket to a connected, authenticated queue.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use downstack_nvme::fabrics::{
    ANY_CONTROLLER, AUTHENTICATE, Connect, ConnectData, ConnectField, Fabrics,
};
use downstack_nvme::{Nqn, Status};
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream};
use zerocopy::FromBytes;

use crate::admin::Association;
use crate::answer::Answer;
use crate::controller::{Controller, JoinError, Membership, Peer};
use crate::limits::{HANDSHAKE_TIME_MAX, HOST_CONNECTIONS_MAX, QUEUE_ENTRIES_MAX, STALL_TIME_MAX};
use crate::link::{End, Link};
use crate::quota::Share;
use crate::server::Shared;
use crate::subsystem::Subsystem;
use crate::worker::Handover;

/// How long to stop accepting when the process is out of descriptors or memory.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Accepts connections until it is cancelled. `name` is the listener's configured address.
pub(crate) async fn listen(shared: Arc<Shared>, listener: TcpListener, name: SocketAddr) {
    let mut refused = 0u64;
    loop {
        let (stream, from) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::warn!(listener = %name, "cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        if let Some((place, handshake)) =
            shared.connections.take(()).zip(shared.handshakes.take(from.ip()))
        {
            tokio::spawn(serve(Arc::clone(&shared), stream, name, place, handshake));
        } else {
            refused += 1;
            if refused.is_power_of_two() {
                tracing::warn!(%from, refused, "refused a connection: too many are open");
            }
        }
    }
}

/// A connection's place under the limits on its kind.
type Tenancy = Box<dyn Send>;

/// What a connection has turned out to be.
enum Role {
    Admin(Box<Association>),
    Io(Membership),
}

async fn serve(
    shared: Arc<Shared>,
    stream: TcpStream,
    listener: SocketAddr,
    place: Share<()>,
    handshake: Share<IpAddr>,
) {
    let (Ok(()), Ok(from), Ok(local)) = (tune(&stream), stream.peer_addr(), stream.local_addr())
    else {
        return;
    };
    let mut link = Link::new(stream, shared.in_capsule_bytes);
    let late = || End::Refused(format!("it did not connect within {HANDSHAKE_TIME_MAX:?}"));
    let connected =
        tokio::time::timeout(HANDSHAKE_TIME_MAX, connect(&shared, &mut link, listener, from.ip()))
            .await;
    drop(handshake);
    let end = match connected.unwrap_or_else(|_| Err(late())) {
        Err(end) => end,
        Ok((Role::Admin(association), _share)) => association.serve(&mut link, local).await,
        Ok((Role::Io(membership), share)) => {
            if let Ok((socket, queue, unread)) = link.into_parts() {
                let barrier = shared.workers.barrier();
                let tenancy = Box::new((place, share));
                shared.workers.serve(Handover {
                    socket,
                    queue,
                    unread,
                    membership,
                    barrier,
                    tenancy,
                });
            }
            return;
        }
    };
    match end {
        End::Closed | End::Io(_) | End::Dismissed => tracing::debug!(%from, "{end}"),
        _ => tracing::warn!(%from, "closing a connection: {end}"),
    }
    link.close().await;
    shared.tidy.notify_one();
}

/// Has the kernel end a connection whose peer has vanished, or has stopped reading.
fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, 2 * STALL_TIME_MAX)?;
    sockopt::set_tcp_keepintvl(stream, STALL_TIME_MAX / 3)?;
    Ok(sockopt::set_tcp_user_timeout(stream, STALL_TIME_MAX.as_millis() as u32)?)
}

/// Why a Connect fails: what the host is told, and what the log says.
struct Refusal(Answer, String);

impl Refusal {
    fn invalid(field: ConnectField, why: String) -> Self {
        Self(Answer::Detailed(Status::CONNECT_INVALID_PARAMETERS, field.result()), why)
    }

    /// Without Do Not Retry, which would make Linux give the controller up.
    fn busy(why: String) -> Self {
        Self(Answer::Error(Status::CONNECT_CONTROLLER_BUSY), why)
    }
}

async fn connect(
    shared: &Arc<Shared>,
    link: &mut Link,
    listener: SocketAddr,
    from: IpAddr,
) -> Result<(Role, Tenancy), End> {
    let (request, connect) = loop {
        let request = link.next_request().await?;
        match Fabrics::parse(&request.command) {
            Some(Fabrics::Connect(connect)) => break (request, connect),
            _ => link.answer(request.pending, Answer::Error(Status::COMMAND_SEQUENCE_ERROR)),
        }
    };
    let (role, share) = match admit(shared, connect, &request.data, listener, from) {
        Ok(admitted) => admitted,
        Err(Refusal(answer, why)) => {
            link.answer(request.pending, answer);
            return Err(End::Refused(why));
        }
    };
    let controller = Arc::clone(match &role {
        Role::Admin(association) => association.controller(),
        Role::Io(membership) => &membership.controller,
    });
    let Controller { id, peer, subsystem, .. } = &*controller;
    link.queue.connected(&connect);
    let admitted = if subsystem.settings().host(&peer.host).is_none_or(|host| host.secret.is_none())
    {
        link.answer(request.pending, Answer::Value((*id).into()));
        (role, share)
    } else {
        link.answer(request.pending, Answer::Value(u64::from(*id) | AUTHENTICATE));
        // Until it has proved who it is, it holds none of that host's queue IDs or connections.
        let association = Some(role).filter(|role| matches!(role, Role::Admin(_)));
        drop(share);
        authenticate(link, peer, subsystem).await?;
        let role = association.map_or_else(|| join(&controller, connect.queue_id), Ok);
        role.and_then(|role| Ok((role, host_share(shared, &peer.host)?)))
            .map_err(|Refusal(_, why)| End::Refused(why))?
    };
    link.flush().await?;
    if link.queue.pending() > 0 {
        return Err(End::Refused("it had other commands pending when it authenticated".into()));
    }
    link.trust();
    Ok(admitted)
}

async fn authenticate(link: &mut Link, peer: &Peer, subsystem: &Arc<Subsystem>) -> Result<(), End> {
    loop {
        let request = link.next_request().await?;
        match Fabrics::parse(&request.command) {
            Some(Fabrics::AuthSend(_) | Fabrics::AuthReceive(_)) => {
                if link.authenticate(request, peer, subsystem).await? {
                    return Ok(());
                }
            }
            _ => link.answer(request.pending, Answer::Error(Status::AUTHENTICATION_REQUIRED)),
        }
    }
}

fn admit(
    shared: &Arc<Shared>,
    connect: Connect,
    data: &[u8],
    listener: SocketAddr,
    from: IpAddr,
) -> Result<(Role, Tenancy), Refusal> {
    let refuse = |status, why: &str| Refusal(Answer::Error(status), why.into());
    let data = ConnectData::ref_from_bytes(data)
        .map_err(|_| refuse(Status::SGL_LENGTH_INVALID, "its Connect has no valid data"))?;
    if connect.format != 0 {
        return Err(refuse(
            Status::CONNECT_INCOMPATIBLE_FORMAT,
            "its Connect has an unknown format",
        ));
    }
    let nqn = |field, bytes| {
        Nqn::from_field(bytes).map_err(|error| Refusal::invalid(field, error.to_string()))
    };
    let (host, name) =
        (nqn(ConnectField::Host, &data.host)?, nqn(ConnectField::Subsystem, &data.subsystem)?);
    if !(1..QUEUE_ENTRIES_MAX).contains(&connect.queue_size) {
        let why = format!(
            "{host} wants a queue size of {}, outside 1 to {}",
            connect.queue_size,
            QUEUE_ENTRIES_MAX - 1
        );
        return Err(Refusal::invalid(ConnectField::QueueSize, why));
    }
    let Some(subsystem) =
        shared.subsystem(&name).filter(|it| it.settings().config.is_served_at(listener))
    else {
        return Err(Refusal::invalid(
            ConnectField::Subsystem,
            format!("{host} asks for {name}, which is not served here"),
        ));
    };
    let Some(grant) = subsystem.settings().grant(&host) else {
        return Err(refuse(
            Status::CONNECT_INVALID_HOST,
            &format!("{host} is not allowed to use {name}"),
        ));
    };
    let share = if name.is_discovery() {
        discovery_share(shared, from)
    } else {
        host_share(shared, &host)
    }?;
    let (peer, id) = (Peer { host, host_id: data.host_id, listener }, data.controller_id.get());
    if connect.queue_id != 0 {
        let own = subsystem
            .controller(id)
            .filter(|it| (&it.peer.host, it.peer.host_id) == (&peer.host, peer.host_id));
        // Its admin queue may just have been lost, and then a new attempt will work.
        let orphan = Answer::Detailed(
            Status::CONNECT_INVALID_PARAMETERS.retryable(),
            ConnectField::ControllerId.result(),
        );
        let controller = own.ok_or_else(|| {
            Refusal(orphan, format!("{} has no controller {id} in {name}", peer.host))
        })?;
        return Ok((join(&controller, connect.queue_id)?, share));
    }
    if id != ANY_CONTROLLER {
        return Err(Refusal::invalid(
            ConnectField::ControllerId,
            format!("{} asks for a static controller", peer.host),
        ));
    }
    let controller =
        subsystem.add_controller(|id| Controller::new(id, peer, Arc::clone(&subsystem), grant));
    let controller = controller
        .ok_or_else(|| Refusal::busy(format!("every controller ID of {name} is in use")))?;
    Ok((
        Role::Admin(Association::new(Arc::clone(shared), controller, connect.keep_alive_ms).into()),
        share,
    ))
}

/// The name that a discovering host gives is only a claim, so it does not count against that host.
fn discovery_share(shared: &Shared, from: IpAddr) -> Result<Tenancy, Refusal> {
    let shares = shared.discoveries.take(()).zip(shared.address_discoveries.take(from));
    Ok(Box::new(
        shares.ok_or_else(|| Refusal::busy("too many discovery connections are open".into()))?,
    ))
}

fn host_share(shared: &Shared, host: &Nqn) -> Result<Tenancy, Refusal> {
    let share = shared.host_connections.take(host.clone()).map(|share| Box::new(share) as Tenancy);
    share.ok_or_else(|| {
        Refusal::busy(format!("{host} has its limit of {HOST_CONNECTIONS_MAX} connections"))
    })
}

fn join(controller: &Arc<Controller>, queue_id: u16) -> Result<Role, Refusal> {
    let host = &controller.peer.host;
    controller.join(queue_id).map(Role::Io).map_err(|error| match error {
        JoinError::NotEnabled => Refusal(
            Answer::Error(Status::COMMAND_SEQUENCE_ERROR.retryable()),
            format!("{host} connects an I/O queue to a controller that is not enabled"),
        ),
        JoinError::BadQueueId => Refusal::invalid(
            ConnectField::QueueId,
            format!("{host} asks for queue {queue_id}, which is in use or beyond those it has"),
        ),
    })
}
