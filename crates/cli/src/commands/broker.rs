//! `gpusluice broker`.

use std::io::Write;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::path::PathBuf;

use gpusluice::Error;
use gpusluice::broker::{Broker, Grants};
use serde_json::json;

use crate::console::Console;
use crate::exit::{Outcome, Status};

/// Take NVMe drives from the kernel, as root, and give users queues on them until a signal ends it
#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The TOML file of grants
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    /// Only read the file and list its grants; no drive is touched
    #[arg(long)]
    check: bool,
}

impl Args {
    pub(crate) fn run(self, console: &Console) -> Outcome {
        let grants = Grants::load(&self.config)?;
        if self.check {
            console.result(&json!({ "grants": grants.to_string().lines().collect::<Vec<_>>() }), &grants)?;
            return Ok(Status::Done);
        }
        // Caught before any drive is taken, so that every one is given back.
        let stop = stop_on_signals().map_err(|error| Error::io("catch signals", error))?;
        let broker = Broker::start(&grants, |line| _ = writeln!(std::io::stderr(), "{line}"))?;
        let socket = grants.socket().to_string_lossy();
        console.result(&json!({ "listening": socket }), format_args!("listening on {socket}"))?;
        if let Some(systemd) = std::env::var_os("NOTIFY_SOCKET") {
            let _ = UnixDatagram::unbound().and_then(|socket| socket.send_to(b"READY=1", systemd));
        }
        broker.serve(stop)?;
        Ok(Status::Done)
    }
}

/// Becomes readable when the process is asked to end.
fn stop_on_signals() -> std::io::Result<UnixStream> {
    let (stop, wake) = UnixStream::pair()?;
    for signal in crate::outputs::fatal_signals() {
        signal_hook::low_level::pipe::register(signal, wake.try_clone()?)?;
    }
    Ok(stop)
}
