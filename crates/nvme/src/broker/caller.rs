//! Who is at the other end of a socket, on the kernel's word.

use std::os::fd::AsRawFd;
use std::{fmt, io};

use super::Grant;
use super::protocol::Socket;
use crate::vfio::name_of;

/// The most supplementary groups that Linux allows.
const MOST_GROUPS: usize = 65536;

#[derive(Debug)]
pub(super) struct Caller {
    /// Zero for a process in a namespace that this one cannot see.
    pub(super) pid: i32,
    pub(super) user: u32,
    groups: Vec<u32>,
    /// Taken at once, since it is wanted most when the process has gone.
    name: String,
}

/// A socket option that is made of up to `most` words.
fn words(socket: &Socket, option: i32, most: usize) -> io::Result<Vec<u32>> {
    let (mut words, mut bytes) = (vec![0_u32; most], 4 * most as libc::socklen_t);
    // SAFETY: the buffer has the length that is passed.
    if unsafe {
        libc::getsockopt(socket.0.as_raw_fd(), libc::SOL_SOCKET, option, words.as_mut_ptr().cast(), &mut bytes)
    } < 0
    {
        return Err(io::Error::last_os_error());
    }
    Ok(words[..bytes as usize / 4].to_vec())
}

impl Caller {
    /// As it was when the connection was made.
    pub(super) fn of(socket: &Socket) -> io::Result<Self> {
        let [pid, user, group] = words(socket, libc::SO_PEERCRED, 3)?[..] else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        let mut groups = words(socket, libc::SO_PEERGROUPS, MOST_GROUPS)?;
        groups.push(group);
        Ok(Self { pid: pid as i32, user, groups, name: name_of(pid as i32) })
    }

    /// Root is no exception, so that a slip of root's cannot overwrite a grant.
    pub(super) fn may_use(&self, grant: &Grant) -> bool {
        grant.users.contains(&self.user) || grant.groups.iter().any(|group| self.groups.contains(group))
    }
}

impl fmt::Display for Caller {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of user {}", self.name, self.user)
    }
}
