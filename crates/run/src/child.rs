//! Running the program as if nothing stood between it and whoever started us: signals go to it, and its end is ours.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::ptr::null_mut;

use libc::{SIGALRM, SIGCHLD, SIGHUP, c_int, sigset_t};

/// All but the faults, those of job control, and those that answer a write of our own.
fn passed_on() -> impl Iterator<Item = c_int> {
    use libc::*;
    let named = [
        SIGHUP, SIGINT, SIGQUIT, SIGABRT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGVTALRM, SIGPROF, SIGWINCH,
        SIGURG, SIGIO, SIGPWR,
    ];
    named.into_iter().chain(SIGRTMIN()..=SIGRTMAX())
}

/// Collects the children that have ended, and gives the status of `program` if it is one. Also whether any still run.
fn reap(program: u32) -> (Option<ExitStatus>, bool) {
    let mut found = None;
    loop {
        let mut status = 0;
        // SAFETY: the pointer is to a local.
        match unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) } {
            none @ ..=0 => return (found, none == 0),
            pid if pid as u32 == program => found = Some(ExitStatus::from_raw(status)),
            _ => {}
        }
    }
}

fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: the first call initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        signals.into_iter().for_each(|signal| _ = libc::sigaddset(set.as_mut_ptr(), signal));
        set.assume_init()
    }
}

/// Holds signals back from this thread, and from the threads that it starts, so that they can be passed on.
#[derive(Debug)]
pub(crate) struct Signals {
    held: sigset_t,
    before: sigset_t,
}

impl Signals {
    pub(crate) fn hold() -> Self {
        let (held, mut before) = (set_of(passed_on().chain([SIGCHLD])), set_of([]));
        // SAFETY: both sets are initialised. With SIGCHLD ignored, the child's status would be thrown away.
        unsafe {
            libc::pthread_sigmask(libc::SIG_BLOCK, &held, &mut before);
            libc::signal(SIGCHLD, libc::SIG_DFL);
        }
        Self { held, before }
    }

    /// Also says whether the program left processes running.
    pub(crate) fn run(&self, mut command: Command) -> io::Result<(Ending, bool)> {
        let before = self.before;
        // Orphans then become ours, and can be seen.
        let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
        // SAFETY: between fork and exec the closure makes only system calls.
        unsafe {
            command.pre_exec(move || {
                // SIGKILL cannot be caught and passed on.
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::signal(libc::SIGXFSZ, libc::SIG_DFL);
                libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
                Ok(())
            })
        };
        #[allow(clippy::zombie_processes, reason = "`reap` waits for it")]
        let child = command.spawn()?;
        // SAFETY: neither call takes a pointer. The session is 0 where its leader is outside our PID namespace.
        let leads_session = unsafe { libc::getsid(0) == libc::getpid() };
        loop {
            if let (Some(status), left_running) = reap(child.id()) {
                return Ok((Ending(status), left_running));
            }
            // SAFETY: zeros are a valid `siginfo_t`, and the child's id is ours until it has been waited for.
            unsafe {
                let mut info: libc::siginfo_t = std::mem::zeroed();
                let signal = libc::sigwaitinfo(&self.held, &mut info);
                // The terminal signals the child itself, but tells only a session's leader of a hang-up.
                let is_ours_alone = info.si_code <= 0 || signal == SIGALRM || (signal == SIGHUP && leads_session);
                if signal > 0 && signal != SIGCHLD && is_ours_alone {
                    libc::kill(child.id() as _, signal);
                }
            }
        }
    }
}

/// How the program ended.
#[derive(Clone, Copy, Debug)]
pub struct Ending(pub(crate) ExitStatus);

impl Ending {
    /// Whether its status was 0.
    pub fn is_success(self) -> bool {
        self.0.success()
    }

    /// Ends this process as the program ended, unless that went well.
    pub fn pass_on(self) {
        if let Some(signal) = self.0.signal() {
            // SAFETY: no handler runs. A core file of ours would take the place of the program's.
            unsafe {
                libc::prctl(libc::PR_SET_DUMPABLE, 0);
                libc::signal(signal, libc::SIG_DFL);
                libc::pthread_sigmask(libc::SIG_UNBLOCK, &set_of([signal]), null_mut());
                libc::raise(signal);
            }
            // The first process of a container cannot be killed from inside.
            std::process::exit(128 + signal);
        }
        if let Some(status @ 1..) = self.0.code() {
            std::process::exit(status);
        }
    }
}
