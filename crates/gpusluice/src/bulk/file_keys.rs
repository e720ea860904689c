//! Tells whether two paths lead to one file, however they are spelled, and before that file exists.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::save::MAX_LINKS;

/// Paths that share a key lead to one file. Inodes are given by their device's number and their own.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum FileKey {
    /// A folder's inode, and a name in that folder.
    Entry((u64, u64), OsString),
    Inode((u64, u64)),
}

/// The entry that `path` names, that of each symbolic link's target, and the file's inode if it exists.
pub(super) fn keys_of(path: &Path) -> Vec<FileKey> {
    let (mut keys, mut path) = (Vec::new(), Path::new(".").join(path));
    while keys.len() < MAX_LINKS
        && let Some((folder, name)) = path.parent().zip(path.file_name())
        && let Ok(facts) = folder.metadata()
    {
        keys.push(FileKey::Entry((facts.dev(), facts.ino()), name.into()));
        let Ok(target) = path.read_link() else { break };
        path = folder.join(target);
    }
    keys.extend(path.metadata().map(|facts| FileKey::Inode((facts.dev(), facts.ino()))));
    keys
}
