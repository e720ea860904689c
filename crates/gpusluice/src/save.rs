//! Saving a file whole or not at all.

use std::collections::BTreeSet;
use std::fs::{self, File, OpenOptions};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use gpusluice_device::thread_cpu;
use gpusluice_fork::{Mutex, PerProcess};
use gpusluice_io::local::{check_close, link_to, reserve};
use rustix::fs::{Access, AtFlags, CWD, OFlags, accessat, linkat};
use rustix::io::Errno;

use crate::{Error, Result, interrupt};

/// Linux's own limit on a chain of symbolic links.
pub(crate) const MAX_LINKS: usize = 40;
/// Even a slow disk syncs this much in well under a second.
const QUICK_SYNC_BYTES: u64 = 8 << 20;
/// What comes before and after the random part of a temporary name.
const TEMPORARY: (&str, &str) = (".gpusluice-", ".tmp");
/// A temporary file that nobody has written for this long is a killed save's. A lock would not reach other machines.
const ABANDONED_AFTER: Duration = Duration::from_secs(24 * 60 * 60);

/// The temporary files that have a name now. Names are made and removed only under this lock.
static NAMED: PerProcess<Mutex<Vec<PathBuf>>> = PerProcess::new();

/// A file on its way to a path. Until [`Save::commit`] the path is as it was, and dropping this leaves nothing behind.
///
/// The bytes go to a temporary file beside the target, which has no name where the file system allows that. A new
/// file's mode follows the umask, a replaced file keeps its mode, and a symbolic link stays and leads to the new
/// contents, as with the shell's `>`. A pipe, a device or `/dev/stdout` cannot be replaced, and is written as it is.
#[derive(Debug)]
pub struct Save {
    file: File,
    path: PathBuf,
    /// The name that the file will get; none for a stream.
    target: Option<PathBuf>,
    /// The file whose owner and mode it takes if there is none at the target.
    model: Option<PathBuf>,
    temporary: Option<PathBuf>,
    /// The mode that the umask gave it, if that would keep even its owner from opening it again.
    strict_mode: Option<u32>,
    is_synced: bool,
}

/// What a save does with a symbolic link to a file.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Links {
    Follow,
    Replace,
}

impl Save {
    /// Starts to save `path`. What would keep it from being replaced is an error now, before any work is done.
    pub fn begin(path: impl AsRef<Path>) -> Result<Self> {
        Self::begin_with(path.as_ref(), Links::Follow)
    }

    /// Like [`Save::begin`], but a symbolic link to a file is itself replaced. That file is left alone, since others
    /// may share it, as the snapshots in a model hub's cache do.
    pub fn begin_replacing_link(path: impl AsRef<Path>) -> Result<Self> {
        Self::begin_with(path.as_ref(), Links::Replace)
    }

    fn begin_with(path: &Path, links: Links) -> Result<Self> {
        crate::require_local(path)?;
        loop {
            interrupt::check()?;
            match Self::start(path, links, true) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                started => return started.map_err(|error| Error::io("create it", error).on(path)),
            }
        }
    }

    fn start(path: &Path, links: Links, try_unnamed: bool) -> io::Result<Self> {
        let stream = |file| Self::of(file, path);
        let target = match follow(path)? {
            Destination::Path(_) if links == Links::Replace => path.into(),
            Destination::Path(target) => target,
            Destination::Descriptor(descriptor) => {
                // SAFETY: it is standard output or /proc has just listed it, and it is only duplicated.
                return Ok(stream(unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()?.into()));
            }
        };
        let mode = match fs::metadata(&target) {
            // A pipe waits for its reader, and the standard library would go on waiting after a signal.
            Ok(old) if !old.is_file() => {
                return Ok(stream(rustix::fs::open(&target, OFlags::WRONLY | OFlags::CLOEXEC, 0.into())?.into()));
            }
            Ok(_) if target.is_symlink() => 0o600,
            // A rename would get past a file's write protection. The contents stay private until they have its mode.
            Ok(_) => accessat(CWD, &target, Access::WRITE_OK, AtFlags::EACCESS).map(|()| 0o600)?,
            Err(_) if target.as_os_str().as_bytes().ends_with(b"/") => return Err(Errno::ISDIR.into()),
            Err(error) if error.kind() == io::ErrorKind::NotFound && target.file_name().is_some() => 0o666,
            Err(error) => return Err(error),
        };
        let mut options = OpenOptions::new();
        options.read(true).write(true).mode(mode);
        let unnamed = try_unnamed.then(|| options.clone().custom_flags(libc::O_TMPFILE).open(folder_of(&target)));
        // Giving it a name later takes /proc.
        let (file, temporary) = match unnamed.and_then(io::Result::ok).filter(|file| link_to(file).exists()) {
            Some(file) => (file, None),
            None => {
                let (file, name) = name_beside(&target, |name| options.clone().create_new(true).open(name))?;
                (file, Some(name))
            }
        };
        let strict_mode = file.metadata().ok().map(|facts| facts.mode()).filter(|mode| mode & 0o600 != 0o600);
        let mut save = Self::of(file, path);
        (save.target, save.temporary, save.strict_mode) = (Some(target), temporary, strict_mode);
        strict_mode.inspect(|mode| save.set_mode(mode | 0o600));
        Ok(save)
    }

    fn of(file: File, path: &Path) -> Self {
        Self {
            file,
            path: path.into(),
            target: None,
            model: None,
            temporary: None,
            strict_mode: None,
            is_synced: false,
        }
    }

    /// Has the file take the owner, group and mode of `model`, unless it replaces a file.
    pub(crate) fn copy_permissions_of(&mut self, model: &Path) {
        self.model = Some(model.into());
    }

    /// The path as it was given.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where to write.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// A path by which this process can open [`Save::file`] again; none for a stream, which is written in order.
    pub fn temporary_path(&self) -> Option<PathBuf> {
        self.target.as_ref().map(|_| self.temporary.clone().unwrap_or_else(|| link_to(&self.file)))
    }

    /// Makes `error` name the path being saved, in place of any temporary one.
    pub fn blame(&self, error: Error) -> Error {
        Error::from(error.kind().clone()).on(&self.path)
    }

    /// Makes the file `len` bytes long and sets the space aside, so that a full disk shows before the work.
    pub fn reserve(&self, len: u64) -> Result<()> {
        if self.target.is_none() || len == 0 {
            return Ok(());
        }
        reserve(&self.file, 0, Some(0..len))
            .and_then(|_| self.file.set_len(len))
            .map_err(|error| Error::io(format!("make room for {len} bytes"), error).on(&self.path))
    }

    /// Makes the contents durable, and leaves the path as it is. Nothing may be written afterwards. A caller with
    /// several files syncs them all before it commits any, so that a failed write changes none.
    pub fn sync(&mut self) -> Result<()> {
        self.sync_counting_cpu().map(drop)
    }

    /// [`Save::sync`], which answers with the CPU time that another thread has spent on it.
    pub(crate) fn sync_counting_cpu(&mut self) -> Result<Duration> {
        if self.is_synced {
            return Ok(Duration::ZERO);
        }
        let cpu = match self.target.clone() {
            Some(target) => {
                self.model.take().inspect(|model| self.inherit(model));
                self.inherit(&target);
                self.strict_mode.inspect(|mode| self.set_mode(*mode));
                make_durable(&self.file)
            }
            None => check_close(&self.file).map(|()| Duration::ZERO).map_err(|error| Error::io("save it", error)),
        };
        self.is_synced = cpu.is_ok();
        cpu.map_err(|error| error.on(&self.path))
    }

    /// Makes the contents durable and puts them at the path.
    pub fn commit(mut self) -> Result<()> {
        self.sync()?;
        interrupt::check()?;
        let Some(target) = self.target.take() else { return Ok(()) };
        self.replace(&target).map_err(|error| Error::io("save it", error).on(&self.path))
    }

    fn replace(&mut self, target: &Path) -> io::Result<()> {
        let link = |name: &Path| Ok(linkat(CWD, link_to(&self.file), CWD, name, AtFlags::SYMLINK_FOLLOW)?);
        // A link cannot replace a file, so only a new one is spared a temporary name.
        if self.temporary.is_none() && link(target).is_err() {
            self.temporary = Some(name_beside(target, link)?.1);
        }
        if let Some(temporary) = &self.temporary {
            let mut named = NAMED.get().lock();
            fs::rename(temporary, target)?;
            named.retain(|name| name != temporary);
            self.temporary = None;
        }
        sync_folder(folder_of(target))
    }

    /// Takes over the owner, group and mode of the file at `path`, as far as this user and this file system may.
    fn inherit(&mut self, path: &Path) {
        let Ok(old) = fs::metadata(path) else { return };
        // A file behind a link stays its owner's, and is often write-protected because it is shared.
        let is_link = path.is_symlink();
        if is_link || fchown(&self.file, Some(old.uid()), Some(old.gid())).is_err() {
            let _ = fchown(&self.file, None, Some(old.gid()));
        }
        self.set_mode(old.mode() | if is_link { 0o600 } else { 0 });
        self.strict_mode = None;
    }

    fn set_mode(&self, mode: u32) {
        let _ = self.file.set_permissions(PermissionsExt::from_mode(mode & 0o777));
    }

    /// Removes the temporary file of every unfinished save, and calls `end` while none can be made or committed.
    /// A program that a signal ends runs no destructors, so it calls this first, though not from within a handler.
    pub fn abandon_all<T>(end: impl FnOnce() -> T) -> T {
        let mut named = NAMED.get().lock();
        named.drain(..).for_each(|name| drop(fs::remove_file(name)));
        end()
    }

    /// Whether saving `path` would overwrite `other`, under any of its names. Neither has to exist yet.
    pub fn would_overwrite(path: &Path, other: &Path) -> bool {
        let place = |path: &Path| match follow(path) {
            Ok(Destination::Path(path)) => Some(folder_of(&path).canonicalize().ok()?.join(path.file_name()?)),
            _ => None,
        };
        match (fs::metadata(path), fs::metadata(other)) {
            (Ok(a), Ok(b)) => a.is_file() && (a.dev(), a.ino()) == (b.dev(), b.ino()),
            _ => place(path).is_some_and(|path| Some(path) == place(other)),
        }
    }
}

impl Drop for Save {
    fn drop(&mut self) {
        if let Some(temporary) = &self.temporary {
            let mut named = NAMED.get().lock();
            let _ = fs::remove_file(temporary);
            named.retain(|name| name != temporary);
        }
    }
}

enum Destination {
    Path(PathBuf),
    /// One of this process's own, as `/dev/stdout` is. Whoever opened it chose whether it appends.
    Descriptor(RawFd),
}

/// Follows symbolic links, even to a file that does not exist yet.
fn follow(path: &Path) -> io::Result<Destination> {
    // A bare /dev may lack the link.
    if path == Path::new("/dev/stdout") {
        return Ok(Destination::Descriptor(1));
    }
    let descriptors = Path::new("/proc/self/fd").canonicalize().ok();
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let Ok(next) = fs::read_link(&path) else { return Ok(Destination::Path(path)) };
        let folder = folder_of(&path).canonicalize()?;
        match path.file_name().and_then(|name| name.to_str()?.parse().ok()) {
            Some(descriptor) if Some(&folder) == descriptors.as_ref() => {
                return Ok(Destination::Descriptor(descriptor));
            }
            _ => path = folder.join(next),
        }
    }
    Err(Errno::LOOP.into())
}

/// Syncs `file`, and asks for the errors that NFS, gcsfuse and Mountpoint report only to `close`.
///
/// No signal ends an `fsync`, so a long one runs on another thread, which an interrupt leaves to finish alone. The
/// answer is that thread's CPU time.
fn make_durable(file: &File) -> Result<Duration> {
    let sync = |file: &File| file.sync_all().and_then(|()| check_close(file));
    let (send, receive) = mpsc::channel();
    let is_long = file.metadata().is_ok_and(|facts| facts.len() > QUICK_SYNC_BYTES);
    let start = |own: File| gpusluice_device::spawn_work(move || drop(send.send(sync(&own).map(|()| thread_cpu()))));
    let synced = match is_long && file.try_clone().and_then(start).is_ok() {
        true => interrupt::wait(|time| receive.recv_timeout(time).ok())?,
        false => sync(file).map(|()| Duration::ZERO),
    };
    synced.map_err(|error| Error::io("save it", error))
}

pub(crate) fn remove_if_there(path: &Path) -> io::Result<()> {
    fs::remove_file(path).or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Twelve hexadecimal digits for a temporary name. A process id would not do: ranks in containers have equal ones, and
/// gcsfuse lets two machines create the same name.
pub(crate) fn random_tag() -> String {
    // A forked child has its parent's random keys.
    let number = RandomState::new().hash_one((std::process::id(), std::time::SystemTime::now()));
    format!("{:012x}", number >> 16)
}

/// Makes a folder's entries durable. One that cannot be opened, or whose file system syncs no folders, is let be.
pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder).map(|folder| folder.sync_all()) {
        Err(error) if error.raw_os_error() == Some(libc::EIO) => Err(error),
        Ok(Err(error)) if !matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EROFS | libc::ENOTSUP)) => {
            Err(error)
        }
        _ => Ok(()),
    }
}

/// Creates a folder and those above it, durably.
pub(crate) fn make_folder(folder: &Path) -> Result<()> {
    let missing: Vec<_> = folder.ancestors().take_while(|above| !above.exists()).collect();
    let made = fs::create_dir_all(folder).and_then(|()| missing.iter().try_for_each(|new| sync_folder(folder_of(new))));
    made.map_err(|error| Error::io("create the folder", error).on(folder))
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Removes the temporary files that killed saves have left. A process lists each folder only once, as it may be large.
fn remove_abandoned(folder: &Path) {
    static LISTED: PerProcess<Mutex<BTreeSet<PathBuf>>> = PerProcess::new();
    if !LISTED.get().lock().insert(folder.into()) {
        return;
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let is_ours = name.to_str().is_some_and(|name| name.starts_with(TEMPORARY.0) && name.ends_with(TEMPORARY.1));
        let age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        if is_ours && age() > Some(ABANDONED_AFTER) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Has `make` create a file under a name beside `target` that is still free.
fn name_beside<T>(target: &Path, make: impl Fn(&Path) -> io::Result<T>) -> io::Result<(T, PathBuf)> {
    remove_abandoned(folder_of(target));
    let mut named = NAMED.get().lock();
    for _ in 0..100 {
        let name = folder_of(target).join(format!("{}{}{}", TEMPORARY.0, random_tag(), TEMPORARY.1));
        match make(&name) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            made => return made.inspect(|_| named.push(name.clone())).map(|made| (made, name)),
        }
    }
    Err(Errno::EXIST.into())
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::fs::symlink;

    use super::*;

    fn names(folder: &Path) -> Vec<String> {
        let mut names: Vec<_> = fs::read_dir(folder).unwrap().map(|e| e.unwrap().file_name()).collect();
        names.sort();
        names.into_iter().map(|name| name.into_string().unwrap()).collect()
    }

    fn written(path: &Path, unnamed: bool) -> Save {
        let save = Save::start(path, Links::Follow, unnamed).unwrap();
        save.file().write_all(b"new").unwrap();
        save
    }

    /// One test, because `abandon_all` reaches every save of the process.
    #[test]
    fn a_path_changes_only_on_commit_with_or_without_unnamed_files() {
        for unnamed in [true, false] {
            let folder = tempfile::tempdir().unwrap();
            let (link, real) = (folder.path().join("link"), folder.path().join("real"));
            symlink("real", &link).unwrap();
            written(&link, unnamed).commit().unwrap();
            assert_eq!(fs::read(&real).unwrap(), b"new");

            fs::write(&real, "old").unwrap();
            fs::set_permissions(&real, PermissionsExt::from_mode(0o640)).unwrap();
            drop(written(&link, unnamed));
            assert_eq!(names(folder.path()), ["link", "real"]);
            let interrupted = written(&link, unnamed);
            assert_eq!(Save::abandon_all(|| names(folder.path())), ["link", "real"]);
            drop(interrupted);

            let save = written(&link, unnamed);
            assert_eq!(fs::read(&real).unwrap(), b"old");
            save.commit().unwrap();
            assert_eq!(fs::read(&real).unwrap(), b"new");
            assert_eq!(fs::metadata(&real).unwrap().mode() & 0o777, 0o640);
            assert!(link.is_symlink());
            assert_eq!(names(folder.path()), ["link", "real"]);

            Save::start(&link, Links::Replace, unnamed).unwrap().commit().unwrap();
            assert_eq!((fs::read(&link).unwrap(), fs::read(&real).unwrap()), (vec![], b"new".to_vec()));
            assert_eq!(names(folder.path()), ["link", "real"]);

            // Each name is free again when the next is chosen, as it seems to be to another machine under gcsfuse.
            let [first, second] = [(); 2].map(|()| written(&real, false).temporary.clone());
            assert_ne!(first, second);
        }
    }
}
