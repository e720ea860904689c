//! A machine's files, live or in a folder. Every fact is read through here, so a capture holds all that was read.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

/// The largest file of interest is /proc/kallsyms.
const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_LINKS: u32 = 40;

/// Why a path gave nothing. That a file is missing is a fact; that it is hidden is the lack of one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Absent {
    Missing,
    Hidden,
}

impl From<io::Error> for Absent {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => Self::Missing,
            _ => Self::Hidden,
        }
    }
}

/// Whether a path is there, as far as that can be seen.
pub(crate) fn presence<T>(seen: &Result<T, Absent>) -> Option<bool> {
    match seen {
        Ok(_) => Some(true),
        Err(Absent::Missing) => Some(false),
        Err(Absent::Hidden) => None,
    }
}

/// What a copied tree of files cannot show by itself.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Metadata {
    /// Paths that could not be read.
    pub(crate) hidden: BTreeSet<String>,
    /// When files were modified, in seconds since 1970.
    pub(crate) modified: BTreeMap<String, i64>,
}

#[derive(Debug)]
pub(crate) enum Entry {
    Folder,
    File(String),
    /// A symbolic link, and the absolute path that it leads to.
    Link(String),
}

/// All that was read.
#[derive(Debug, Default)]
pub(crate) struct Record {
    pub(crate) entries: BTreeMap<String, Entry>,
    pub(crate) metadata: Metadata,
    /// Host names that were come across, which a capture must leave out.
    pub(crate) hosts: BTreeSet<String>,
}

pub(crate) struct Root {
    /// `None` for the machine that this runs on.
    folder: Option<PathBuf>,
    metadata: Metadata,
    record: Option<RefCell<Record>>,
}

impl Root {
    pub(crate) fn live() -> Self {
        let mut metadata = Metadata::default();
        // Where these are not mounted, as in a chroot, a missing file says nothing about the machine.
        for (mount, sign) in [("/proc", "/proc/self"), ("/sys", "/sys/devices")] {
            if !Path::new(sign).exists() {
                metadata.hidden.insert(mount.into());
            }
        }
        Self { folder: None, metadata, record: None }
    }

    pub(crate) fn in_folder(folder: &Path, metadata: Metadata) -> Self {
        Self { folder: Some(folder.into()), metadata, record: None }
    }

    /// Starts to keep what is read.
    pub(crate) fn recording(mut self) -> Self {
        let host = self.value("/proc/sys/kernel/hostname");
        self.record = Some(RefCell::new(Record { hosts: host.into_iter().collect(), ..Record::default() }));
        self
    }

    pub(crate) fn into_record(self) -> Record {
        self.record.unwrap_or_default().into_inner()
    }

    pub(crate) fn conceal_host(&self, host: &str) {
        self.note(|record| _ = record.hosts.insert(host.into()));
    }

    /// The part of a file that `keep` picks. Only that part is recorded, so `keep` must leave its own result alone.
    pub(crate) fn excerpt(&self, path: &str, keep: impl FnOnce(&str) -> String) -> Result<String, Absent> {
        self.excerpt_of_head(path, MAX_FILE_BYTES, keep)
    }

    /// The same, from the first `limit` bytes.
    pub(crate) fn excerpt_of_head(
        &self,
        path: &str,
        limit: u64,
        keep: impl FnOnce(&str) -> String,
    ) -> Result<String, Absent> {
        self.visit(path, |real| {
            // A tree from elsewhere may hold a pipe or a device, which would never end.
            if !fs::metadata(self.on_disk(real))?.is_file() {
                return Err(Absent::Hidden);
            }
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let file = rustix::fs::open(self.on_disk(real), flags, Mode::empty()).map_err(io::Error::from)?;
            let mut bytes = Vec::new();
            fs::File::from(file).take(limit).read_to_end(&mut bytes)?;
            let text = keep(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}'));
            self.note(|record| _ = record.entries.insert(real.into(), Entry::File(text.clone())));
            Ok(text)
        })
    }

    /// The lines of a file that pass `wanted`.
    pub(crate) fn lines(&self, path: &str, wanted: impl Fn(&str) -> bool) -> Result<String, Absent> {
        self.excerpt(path, |text| text.lines().filter(|line| wanted(line)).flat_map(|line| [line, "\n"]).collect())
    }

    /// The one value that a file such as a sysfs attribute holds.
    pub(crate) fn value(&self, path: &str) -> Option<String> {
        let text = self.excerpt_of_head(path, 4096, str::to_owned).ok()?;
        Some(text.trim().to_owned()).filter(|value| !value.is_empty())
    }

    pub(crate) fn number<T: std::str::FromStr>(&self, path: &str) -> Option<T> {
        self.value(path)?.parse().ok()
    }

    /// A `1` or `Y`, or a `0` or `N`.
    pub(crate) fn switch(&self, path: &str) -> Option<bool> {
        Some(!matches!(self.value(path)?.as_str(), "0" | "N" | "n"))
    }

    pub(crate) fn exists(&self, path: &str) -> Option<bool> {
        presence(&self.resolve(path))
    }

    /// The path with no symbolic link left in it.
    pub(crate) fn resolve(&self, path: &str) -> Result<String, Absent> {
        self.visit(path, |real| self.follow(real))
    }

    /// The sorted names in a folder that pass `wanted`.
    pub(crate) fn list(&self, path: &str, wanted: impl Fn(&str) -> bool) -> Result<Vec<String>, Absent> {
        self.visit(path, |real| {
            let entries = fs::read_dir(self.on_disk(real))?;
            let mut names: Vec<_> = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()).collect();
            names.retain(|name| wanted(name));
            names.sort();
            if self.record.is_some() {
                names.iter().for_each(|name| _ = self.follow(&format!("{real}/{name}")));
            }
            Ok(names)
        })
    }

    pub(crate) fn modified(&self, path: &str) -> Option<i64> {
        let on_disk = || self.visit(path, |real| Ok(fs::metadata(self.on_disk(real))?.mtime())).ok();
        let time = self.metadata.modified.get(path).copied().or_else(on_disk)?;
        self.note(|record| _ = record.metadata.modified.insert(path.into(), time));
        Some(time)
    }

    fn visit<T>(&self, path: &str, read: impl FnOnce(&str) -> Result<T, Absent>) -> Result<T, Absent> {
        let seen = if self.metadata.hidden.iter().any(|hidden| Path::new(path).starts_with(hidden)) {
            Err(Absent::Hidden)
        } else if self.folder.is_none() && self.record.is_none() {
            read(path)
        } else {
            self.follow(path).and_then(|real| read(&real))
        };
        if matches!(seen, Err(Absent::Hidden)) {
            self.note(|record| _ = record.metadata.hidden.insert(path.into()));
        }
        seen
    }

    /// Follows links as if the folder were `/`, so that none leads out of it.
    fn follow(&self, path: &str) -> Result<String, Absent> {
        self.follow_within(path, &mut { MAX_LINKS })
    }

    fn follow_within(&self, path: &str, links_left: &mut u32) -> Result<String, Absent> {
        let mut real = String::new();
        for part in path.split('/').filter(|part| !matches!(*part, "" | ".")) {
            if part == ".." {
                real.truncate(real.rfind('/').unwrap_or(0));
                continue;
            }
            let next = format!("{real}/{part}");
            let kind = fs::symlink_metadata(self.on_disk(&next))?.file_type();
            // The process id behind /proc/self is of no interest.
            let own_process = self.folder.is_none() && next == "/proc/self";
            let entry = if kind.is_symlink() && !own_process {
                *links_left = links_left.checked_sub(1).ok_or(Absent::Hidden)?;
                let target = fs::read_link(self.on_disk(&next))?;
                real = self.follow_within(&Path::new(&real).join(target).to_string_lossy(), links_left)?;
                Entry::Link(real.clone())
            } else {
                real.clone_from(&next);
                if kind.is_dir() || own_process { Entry::Folder } else { Entry::File(String::new()) }
            };
            self.note(|record| _ = record.entries.entry(next).or_insert(entry));
        }
        Ok(real)
    }

    fn on_disk(&self, path: &str) -> PathBuf {
        self.folder.as_deref().unwrap_or(Path::new("/")).join(path.trim_start_matches('/'))
    }

    fn note(&self, change: impl FnOnce(&mut Record)) {
        if let Some(record) = &self.record {
            change(&mut record.borrow_mut());
        }
    }
}

/// The folder and the last name of a path.
pub(crate) fn split_name(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}
