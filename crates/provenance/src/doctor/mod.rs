//! Which routes a machine allows for a path and a device, what blocks the others, and how to mend it.
//!
//! ```
//! use gpusluice_provenance::{Route, doctor::Examination};
//!
//! let diagnosis = Examination::new().path("/").run()?;
//! assert_eq!(diagnosis.routes[&Route::Buffered].possible, Some(true));
//! # Ok::<(), gpusluice_provenance::doctor::DoctorError>(())
//! ```

mod diagnosis;
mod report;
pub(crate) mod rules;

use std::io;
use std::path::{Path, PathBuf};

pub use diagnosis::{Diagnosis, Prospect};

use crate::machine::probes::Probes;
pub use crate::machine::probes::{CudaProbe, GpuProbe};
use crate::machine::root::{Metadata, Root};
pub use crate::machine::vfio::{GrantProbe, Granted};
use crate::machine::{Depth, Facts, capture};

/// The device to give verdicts for.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Target {
    /// The first GPU, or the CPU where there is none. For a capture, the device that it was made for.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this CUDA number.
    Cuda(u32),
}

/// Why there is no diagnosis.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DoctorError {
    /// The path, the root or the capture's folder could not be used.
    #[error("cannot {action} {}: {source}", path.display())]
    Io {
        /// What was tried.
        action: &'static str,
        /// On what.
        path: PathBuf,
        /// The system's answer.
        source: io::Error,
    },
    /// A capture never overwrites anything.
    #[error("{} is not empty; name a new folder for the capture", .0.display())]
    CaptureFolderInUse(PathBuf),
    /// The capture's manifest is damaged, or from a later release.
    #[error("cannot read the capture {}: {cause}", path.display())]
    BadCapture {
        /// The manifest.
        path: PathBuf,
        /// What is wrong with it.
        cause: String,
    },
    /// A capture holds only what bears on the path that it was made for.
    #[error("the capture was made for {captured:?} and says nothing about {asked:?}; leave the path out")]
    PathNotCaptured {
        /// The path that the capture was made for.
        captured: String,
        /// The path that was asked about.
        asked: PathBuf,
    },
    /// The machine has GPUs, but not this one.
    #[error("there is no cuda:{asked}; the GPUs are numbered from 0 to {}", count - 1)]
    NoSuchGpu {
        /// The number that was asked for.
        asked: u32,
        /// How many there are.
        count: usize,
    },
}

impl DoctorError {
    pub(crate) fn io(action: &'static str, path: &Path, source: io::Error) -> Self {
        Self::Io { action, path: path.into(), source }
    }
}

/// What to examine. It needs no root, and writes nothing but the capture, if one is asked for.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct Examination {
    path: Option<PathBuf>,
    root: Option<PathBuf>,
    capture: Option<PathBuf>,
    target: Target,
    grant: Option<GrantProbe>,
}

impl Examination {
    /// The current folder on this machine, and its first GPU.
    pub fn new() -> Self {
        Self::default()
    }

    /// The file, or a folder whose files are meant.
    pub fn path(self, path: impl Into<PathBuf>) -> Self {
        Self { path: Some(path.into()), ..self }
    }

    /// Reads a capture, or any folder that holds `proc`, `sys` and so on, in place of this machine.
    pub fn root(self, folder: impl Into<PathBuf>) -> Self {
        Self { root: Some(folder.into()), ..self }
    }

    /// Saves what is read into a new folder, without host names, serial numbers or UUIDs.
    pub fn capture(self, folder: impl Into<PathBuf>) -> Self {
        Self { capture: Some(folder.into()), ..self }
    }

    /// The device to give verdicts for.
    pub fn target(self, target: Target) -> Self {
        Self { target, ..self }
    }

    /// The path, and whether the machine is this one.
    #[doc(hidden)]
    pub fn asked(&self) -> (Option<&Path>, bool) {
        (self.path.as_deref(), self.root.is_none())
    }

    /// Takes the path for a grant's, about which a client has found this.
    #[doc(hidden)]
    pub fn grant(self, probe: GrantProbe) -> Self {
        Self { grant: Some(probe), ..self }
    }

    /// Examines without asking CUDA: GPUs are known only as far as the kernel's driver shows them.
    pub fn run(&self) -> Result<Diagnosis, DoctorError> {
        self.examine(|| None)
    }

    /// Examines with what `ask_cuda` finds. It is called only if the machine is this one.
    pub fn run_with(&self, ask_cuda: impl FnOnce() -> CudaProbe) -> Result<Diagnosis, DoctorError> {
        self.examine(|| Some(ask_cuda()))
    }

    fn examine(&self, ask_cuda: impl FnOnce() -> Option<CudaProbe>) -> Result<Diagnosis, DoctorError> {
        let (root, mut probes) = match &self.root {
            Some(folder) => self.stored_machine(folder)?,
            None => {
                let path = self.path.as_deref().unwrap_or(Path::new("."));
                let probes = match self.grant.clone() {
                    Some(grant) => Probes::of_grant(path, grant),
                    None => Probes::of_path(path).map_err(|source| DoctorError::io("examine", path, source))?,
                };
                (Root::live(), Probes { cuda: ask_cuda().map(CudaProbe::without_uuids), ..probes })
            }
        };
        if self.target != Target::Auto {
            probes.target = self.target;
        }
        let root = if self.capture.is_some() { root.recording() } else { root };
        let facts = Facts::gather(&root, &probes, Depth::Full);
        let count = probes.cuda.as_ref().map_or(facts.gpus.len(), |cuda| cuda.gpus.len());
        if let (Target::Cuda(asked), None, 1..) = (probes.target, facts.gpu(), count) {
            return Err(DoctorError::NoSuchGpu { asked, count });
        }
        if let Some(folder) = &self.capture {
            capture::save(folder, root.into_record(), probes)?;
        }
        Ok(Diagnosis::new(facts))
    }

    fn stored_machine(&self, folder: &Path) -> Result<(Root, Probes), DoctorError> {
        let Some(manifest) = capture::load(folder)? else {
            let path = self.path.as_deref().unwrap_or(Path::new("/"));
            let probes =
                self.grant.clone().map_or_else(|| Probes::untried(path), |grant| Probes::of_grant(path, grant));
            return Ok((Root::in_folder(folder, Metadata::default()), probes));
        };
        let probes = manifest.probes;
        if let Some(asked) = self.path.as_ref().filter(|asked| !capture::covers(&probes, asked)) {
            return Err(DoctorError::PathNotCaptured { captured: probes.path, asked: asked.clone() });
        }
        Ok((Root::in_folder(folder, manifest.metadata), probes))
    }
}
