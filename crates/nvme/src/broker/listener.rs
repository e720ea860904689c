//! The broker's socket in the file system.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FlockOperation, flock};
use rustix::net::{self, SocketAddrUnix, SocketFlags};

use super::protocol::Socket;
use crate::explain::refuse;

#[derive(Debug)]
pub(super) struct Listener {
    pub(super) socket: Socket,
    path: PathBuf,
    /// Tells a living broker's socket from one that a killed broker has left.
    _lock: File,
}

impl Listener {
    /// Anyone may connect: the grants decide who gets anything.
    pub(super) fn bind(path: &Path) -> io::Result<Self> {
        let address = SocketAddrUnix::new(path)?;
        if let Some(folder) = path.parent().filter(|folder| !folder.as_os_str().is_empty() && !folder.exists()) {
            fs::create_dir_all(folder)?;
            fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        }
        let mut lock_path = path.as_os_str().to_owned();
        lock_path.push(".lock");
        let lock =
            File::options().append(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW).open(lock_path)?;
        if flock(&lock, FlockOperation::NonBlockingLockExclusive).is_err() {
            refuse!(AddrInUse, "another broker is listening there");
        }
        match fs::symlink_metadata(path) {
            Ok(found) if found.file_type().is_socket() => fs::remove_file(path)?,
            Ok(_) => refuse!(AlreadyExists, "something that is not a socket is there"),
            Err(_) => {}
        }
        let socket = Socket::new()?;
        net::bind(&socket.0, &address)?;
        let listener = Self { socket, path: path.into(), _lock: lock };
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        net::listen(&listener.socket.0, 1024)?;
        Ok(listener)
    }

    pub(super) fn accept(&self) -> io::Result<Socket> {
        Ok(Socket(net::accept_with(&self.socket.0, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
