//! The privileged half: a [`Broker`] takes drives once and hands out queues, and a [`Client`] asks it for them.

mod caller;
mod claims;
mod client;
mod connection;
mod exclusive;
mod inventory;
mod listener;
mod memory;
mod protocol;
mod relayed;
mod settings;
mod watched;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, Scope};
use std::time::Duration;

use gpusluice_fork::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

use crate::explain::{Explain, refuse};
use claims::Claims;
pub use client::{Attachment, Client, Doorbells, Link, Peer};
use connection::{Connection, Handler, Shared};
use inventory::Inventory;
use listener::Listener;
use protocol::Say;
pub use protocol::{Description, Member, Report};
pub use settings::{DEFAULT_SOCKET, Grant, Limits, Mode, Settings, Storage};

/// How often the drives are looked at for commands that are overdue.
const ROUNDS: Duration = Duration::from_millis(250);

type Log = dyn Fn(&str) + Send + Sync;
type Connections = Mutex<Vec<Arc<Connection>>>;

/// Has taken its drives, and listens. Dropping it gives the drives back.
pub struct Broker {
    inventory: Inventory,
    listener: Listener,
    limits: Limits,
    log: Box<Log>,
}

impl Broker {
    /// Takes every drive that `settings` name, or none. `log` is given a line for each event.
    pub fn start(settings: &Settings, log: impl Fn(&str) + Send + Sync + 'static) -> io::Result<Self> {
        settings.check()?;
        let listener =
            Listener::bind(&settings.socket).about(format_args!("cannot listen on {}", settings.socket.display()))?;
        let inventory = Inventory::take(settings, &log)?;
        Ok(Self { inventory, listener, limits: settings.limits, log: Box::new(log) })
    }

    /// Serves until `stop` is readable. It then ends every client's connection, and gives the drives back.
    pub fn serve(self, stop: impl AsFd) -> io::Result<()> {
        let (claims, connections) = (Claims::default(), Connections::default());
        let shared = Shared { offers: &self.inventory.offers, claims: &claims, limits: &self.limits, log: &*self.log };
        let served = thread::scope(|scope| {
            // The watch outlasts the connections, which rely on it to end their commands.
            let (_on_duty, dismissed) = mpsc::channel();
            if !self.inventory.shared.is_empty() {
                thread::Builder::new().name("sluice-watch".into()).spawn_scoped(scope, || self.watch(dismissed))?;
            }
            thread::scope(|scope| {
                let served = self.receive(stop.as_fd(), |connection| admit(scope, shared, &connections, connection));
                connections.lock().iter().for_each(|connection| connection.evict());
                served
            })
        });
        served.and(self.inventory.give_back())
    }

    fn receive(&self, stop: BorrowedFd<'_>, admit: impl Fn(&Arc<Connection>) -> io::Result<()>) -> io::Result<()> {
        loop {
            let mut sources =
                [stop, self.listener.socket.0.as_fd()].map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
            match poll(&mut sources, None) {
                Ok(_) if !sources[0].revents().is_empty() => return Ok(()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(error) => return Err(error).about("cannot wait for clients"),
            }
            match self.listener.accept().and_then(Connection::new).map(Arc::new) {
                Ok(connection) => {
                    _ = admit(&connection).map_err(|error| connection.socket.send(&Say::refusal(&error), &[]))
                }
                // Most likely there is no descriptor to be had, until some client leaves.
                Err(_) => thread::sleep(Duration::from_millis(10)),
            }
        }
    }

    fn watch(&self, dismissed: Receiver<()>) {
        while dismissed.recv_timeout(ROUNDS) == Err(RecvTimeoutError::Timeout) {
            for (address, drive) in &self.inventory.shared {
                if let Err(error) = drive.watch() {
                    (self.log)(&format!("drive {address}: {error}"));
                }
            }
        }
    }
}

/// Gives a connection a thread, if its user has a grant and is within the limit.
fn admit<'scope>(
    scope: &'scope Scope<'scope, '_>,
    shared: Shared<'scope>,
    connections: &'scope Connections,
    connection: &Arc<Connection>,
) -> io::Result<()> {
    let (user, mut present) = (connection.caller.user, connections.lock());
    if !shared.offers.iter().any(|offer| connection.caller.may_use(&offer.grant)) {
        refuse!(PermissionDenied, "user {user} has no grant, and is in no group that has one");
    }
    if present.iter().filter(|other| other.caller.user == user).count() >= shared.limits.connections {
        refuse!(
            ResourceBusy,
            "user {user} has reached the broker's limit of {} connections",
            shared.limits.connections
        );
    }
    let handler = Handler { shared, connection: connection.clone() };
    thread::Builder::new().name("sluice-client".into()).spawn_scoped(scope, move || {
        // One client's trouble must not become the others'.
        let _ = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| handler.run()));
        connections.lock().retain(|other| !Arc::ptr_eq(other, &handler.connection));
        // A client that waits for this knows that all it had is free again.
        handler.connection.socket.hang_up();
    })?;
    present.push(connection.clone());
    Ok(())
}

impl std::fmt::Debug for Broker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Broker").field("listener", &self.listener).finish_non_exhaustive()
    }
}
