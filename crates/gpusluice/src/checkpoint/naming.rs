//! Which files a path stands for.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::malformed;
use crate::{Error, Result};

const EXTENSION: &str = ".safetensors";
const INDEX: &str = ".index.json";
const USUAL: &str = "model.safetensors";

pub(super) enum Found {
    Files(Vec<PathBuf>),
    Index(PathBuf),
}

pub(super) fn ends_with(path: &Path, end: &str) -> bool {
    path.as_os_str().as_bytes().to_ascii_lowercase().ends_with(end.as_bytes())
}

/// A broken link counts, so that it is reported and not passed over.
pub(super) fn is_there(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// What loading `path` reads. A single file comes before an index of the same name, as it does in transformers.
pub(super) fn find(path: &Path) -> Result<Found> {
    if ends_with(path, ".json") && !path.is_dir() {
        return Ok(Found::Index(path.into()));
    }
    let names = Names::of(path, false);
    if !is_there(&names.single) && is_there(&names.index()) {
        return Ok(Found::Index(names.index()));
    }
    if is_there(&names.single) || !path.is_dir() {
        return Ok(Found::Files(vec![names.single]));
    }
    search(path).map_err(|error| error.on(path))
}

fn search(folder: &Path) -> Result<Found> {
    let entries = folder.read_dir().and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut entries: Vec<PathBuf> = entries.map_err(|error| Error::io("list it", error))?;
    // Archives from macOS carry a `._NAME` beside each file.
    entries.retain(|entry| !name_of(entry).starts_with('.'));
    entries.sort();
    let ending = |end: &str| entries.iter().filter(|entry| ends_with(entry, end)).cloned().collect::<Vec<_>>();
    let (mut indexes, files) = (ending(&format!("{EXTENSION}{INDEX}")), ending(EXTENSION));
    if indexes.len() > 1 {
        let names: Vec<_> = indexes.iter().map(|index| name_of(index)).collect();
        return Err(Error::invalid(format!("it holds several indexes, {names:?}; name one of them")));
    }
    if let Some(index) = indexes.pop() {
        return Ok(Found::Index(index));
    }
    if files.is_empty() {
        return Err(Error::io("find a .safetensors file or an index in it", rustix::io::Errno::NOENT));
    }
    let names: Vec<_> = files.iter().map(|file| name_of(file)).collect();
    let numbered: Vec<_> = names.iter().filter_map(|name| set_of(name)).collect();
    for set @ (stem, count) in &numbered {
        let present = numbered.iter().filter(|other| *other == set).count();
        if present < *count {
            return Err(malformed(format!("it has no index, and only {present} of the {count} shards of {stem:?}")));
        }
    }
    Ok(Found::Files(files))
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

/// The stem and the count in a name such as `model-00001-of-00003.safetensors`.
fn set_of(name: &str) -> Option<(&str, usize)> {
    let (front, back) = name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
    let (stem, number) = front.rsplit_once('-')?;
    number.parse::<usize>().ok()?;
    Some((stem, back.split('.').next()?.parse().ok()?))
}

/// The files that one checkpoint may be saved as.
#[derive(Debug)]
pub(super) struct Names {
    /// The checkpoint as one file. The others are named after it.
    pub(super) single: PathBuf,
    /// Whether the path named the folder.
    pub(super) is_folder: bool,
}

impl Names {
    pub(super) fn of(path: &Path, is_sharded: bool) -> Self {
        let bytes = path.as_os_str().as_bytes();
        let is_index = bytes.ends_with(INDEX.as_bytes());
        let is_new_folder = is_sharded && !is_index && !ends_with(path, EXTENSION) && !is_there(path);
        if path.is_dir() || bytes.ends_with(b"/") || is_new_folder {
            return Self { single: path.join(USUAL), is_folder: true };
        }
        let single = bytes.strip_suffix(INDEX.as_bytes()).filter(|_| is_sharded).unwrap_or(bytes);
        Self { single: std::ffi::OsStr::from_bytes(single).into(), is_folder: false }
    }

    pub(super) fn folder(&self) -> &Path {
        crate::save::folder_of(&self.single)
    }

    pub(super) fn index(&self) -> PathBuf {
        let mut name = self.single.clone().into_os_string();
        name.push(INDEX);
        name.into()
    }

    fn stem(&self) -> String {
        let name = name_of(&self.single);
        name.strip_suffix(EXTENSION).unwrap_or(&name).into()
    }

    /// Names for `count` shards, none of them taken: an older checkpoint stays whole until the index replaces it.
    pub(super) fn shards(&self, count: usize, is_taken: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
        let (stem, mut turn) = (self.stem(), 0);
        loop {
            let mark = if turn == 0 { String::new() } else { format!(".{turn}") };
            let name = |number| PathBuf::from(format!("{stem}-{number:05}-of-{count:05}{mark}{EXTENSION}"));
            let names: Vec<_> = (1..=count).map(name).collect();
            if !names.iter().any(|name| is_taken(name)) {
                return names;
            }
            turn += 1;
        }
    }

    /// Whether a save could have made `file`, which an index names.
    pub(super) fn is_shard(&self, file: &Path) -> bool {
        file.to_str().and_then(set_of).is_some_and(|(stem, _)| stem == self.stem())
    }
}
