//! Tells whether two paths lead to one file, however they are spelled, and before that file exists.

use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::save::MAX_LINKS;

/// The numbers of a device and of an inode on it.
type InodeNumbers = (u64, u64);

/// Paths that share a key lead to one file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum FileKey {
    /// An absolute path, which is all that is known while its folder does not exist.
    Path(PathBuf),
    /// A folder, and a name in it.
    Entry(InodeNumbers, OsString),
    Inode(InodeNumbers),
}

/// For each path: itself, its entry, the entries that its symbolic links lead to, and last its inode if it has one.
pub(super) fn keys_of<'a>(paths: impl IntoIterator<Item = &'a Path>) -> Vec<FileKey> {
    let numbers = |facts: Metadata| (facts.dev(), facts.ino());
    let (mut keys, mut last_folder) = (Vec::new(), (PathBuf::new(), None));
    for mut path in paths.into_iter().filter_map(|path| std::path::absolute(path).ok()) {
        keys.push(FileKey::Path(path.clone()));
        for _ in 0..MAX_LINKS {
            let Some((folder, name)) = path.parent().zip(path.file_name()) else { break };
            if last_folder.0 != folder {
                last_folder = (folder.into(), folder.metadata().ok().map(numbers));
            }
            keys.extend(last_folder.1.map(|folder| FileKey::Entry(folder, name.into())));
            let Ok(facts) = path.symlink_metadata() else { break };
            let Some(Ok(target)) = facts.is_symlink().then(|| path.read_link()) else {
                keys.push(FileKey::Inode(numbers(facts)));
                break;
            };
            path = folder.join(target);
        }
    }
    keys
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_keeps_a_key_while_its_folder_and_its_file_are_made_and_shares_none_with_a_neighbour() {
        let top = tempfile::tempdir().unwrap();
        let (path, neighbour) = (top.path().join("new/a"), top.path().join("new/b"));
        let before = keys_of([&*path]);
        std::fs::create_dir(top.path().join("new")).unwrap();
        [&path, &neighbour].iter().for_each(|path| std::fs::write(path, "").unwrap());
        let (after, others) = (keys_of([&*path]), keys_of([&*neighbour]));
        assert!(before.iter().any(|key| after.contains(key)));
        assert!(!after.iter().any(|key| others.contains(key)));
    }
}
