//! A capture on disk: the files that were read, and beside them a manifest of what the probes found.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::probes::Probes;
use super::redact::{Redactor, may_be_redacted};
use super::root::{Absent, Entry, Metadata, Record, Root};
use crate::doctor::DoctorError;

const MANIFEST: &str = "gpusluice-capture.json";
const FORMAT: u64 = 1;
const CONFIG_VARIABLE: &str = "CUFILE_ENV_PATH_JSON";

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    format: u64,
    pub(crate) probes: Probes,
    #[serde(flatten)]
    pub(crate) metadata: Metadata,
}

/// The manifest in `folder`. A plain tree of `proc`, `sys` and so on has none.
pub(crate) fn load(folder: &Path) -> Result<Option<Manifest>, DoctorError> {
    fs::read_dir(folder).map_err(|source| DoctorError::io("read the folder", folder, source))?;
    let bad = |cause: String| DoctorError::BadCapture { path: folder.join(MANIFEST), cause };
    let text = match Root::in_folder(folder, Metadata::default()).excerpt_of_head(MANIFEST, 1 << 20, str::to_owned) {
        Ok(text) => text,
        Err(Absent::Missing) => return Ok(None),
        Err(Absent::Hidden) => return Err(bad("it is not a readable file".into())),
    };
    let json: Value = serde_json::from_str(&text).map_err(|error| bad(error.to_string()))?;
    if let Some(format) = json["format"].as_u64().filter(|format| *format > FORMAT) {
        return Err(bad(format!("it has format {format}, and this release reads up to {FORMAT}; upgrade gpusluice")));
    }
    serde_json::from_value(json).map_err(|error| bad(error.to_string()))
}

/// Whether `asked` is the path that a capture was made for. Parts that may have been redacted match anything.
pub(crate) fn covers(probes: &Probes, asked: &Path) -> bool {
    [&probes.path, &probes.asked].into_iter().map(Path::new).any(|captured| {
        let alike = |(a, b): (&OsStr, &OsStr)| a == b || may_be_redacted(&a.to_string_lossy());
        captured.iter().count() == asked.iter().count() && captured.iter().zip(asked).all(alike)
    })
}

/// Writes a capture into `folder`, which must be new or empty.
pub(crate) fn save(folder: &Path, record: Record, probes: Probes) -> Result<(), DoctorError> {
    let failed = |source| DoctorError::io("write the capture to", folder, source);
    fs::create_dir_all(folder).map_err(failed)?;
    if fs::read_dir(folder).map_err(failed)?.next().is_some() {
        return Err(DoctorError::CaptureFolderInUse(folder.into()));
    }
    write(folder, record, probes).map_err(failed)
}

fn write(folder: &Path, record: Record, mut probes: Probes) -> io::Result<()> {
    let mut redactor = Redactor::new(&record.hosts);
    for path in [&mut probes.path, &mut probes.asked].into_iter().chain(probes.environment.get_mut(CONFIG_VARIABLE)) {
        *path = redactor.redact_path(path);
    }
    let manifest = serde_json::to_string_pretty(&Manifest { format: FORMAT, probes, metadata: record.metadata })?;
    // Emptied first and filled last: a capture that was cut short must not pass for a plain tree.
    fs::write(folder.join(MANIFEST), "")?;
    for (path, entry) in &record.entries {
        let path = redactor.redact_path(path);
        let on_disk = folder.join(path.trim_start_matches('/'));
        match entry {
            Entry::Folder => fs::create_dir_all(on_disk)?,
            Entry::File(text) => fs::write(on_disk, redactor.redact(text))?,
            Entry::Link(target) => {
                let up = "../".repeat(path.matches('/').count() - 1);
                std::os::unix::fs::symlink(format!("{up}.{}", redactor.redact_path(target)), on_disk)?;
            }
        }
    }
    fs::write(folder.join(MANIFEST), redactor.redact(&manifest) + "\n")
}
