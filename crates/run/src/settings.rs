//! What a launch tells the library, and the variables that carry it.

use std::env::{var, var_os};
use std::path::PathBuf;
use std::process::Command;

use gpusluice::{DeviceChoice, RouteRequest};

const LEDGER: &str = "GPUSLUICE_RUN_LEDGER";
const ROUTE: &str = "GPUSLUICE_RUN_ROUTE";
const DEVICE: &str = "GPUSLUICE_RUN_DEVICE";
const PINNED: &str = "GPUSLUICE_RUN_PINNED";

/// How the library serves a program.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// With [`RouteRequest::Cufile`] it only watches the real library.
    pub route: RouteRequest,
    /// The only device whose memory it takes, besides the host's.
    pub device: DeviceChoice,
    /// The budget for pinned pages.
    pub pinned: Option<u64>,
    /// The folder of the [`Ledger`](crate::Ledger). There is none where the program was started in another way.
    pub ledger: Option<PathBuf>,
}

impl Settings {
    /// Those that this process was started with.
    pub fn inherited() -> Self {
        fn parsed<T: std::str::FromStr>(name: &str) -> Option<T> {
            var(name).ok()?.parse().ok()
        }
        Self {
            route: parsed(ROUTE).unwrap_or_default(),
            device: parsed(DEVICE).unwrap_or_default(),
            pinned: parsed(PINNED),
            ledger: var_os(LEDGER).filter(|folder| !folder.is_empty()).map(PathBuf::from),
        }
    }

    pub(crate) fn hand_to(&self, command: &mut Command) {
        let device = match self.device {
            DeviceChoice::Auto => "auto".into(),
            DeviceChoice::Cpu => "cpu".into(),
            DeviceChoice::Cuda(ordinal) => ordinal.map_or("cuda".into(), |ordinal| format!("cuda:{ordinal}")),
        };
        command.env(ROUTE, self.route.name()).env(DEVICE, device).env(LEDGER, self.ledger.clone().unwrap_or_default());
        command.env(PINNED, self.pinned.map(|bytes| bytes.to_string()).unwrap_or_default());
    }
}
