//! One serving thread: it polls its share of the doorbells, and judges from its own load how many threads are needed.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use gpusluice_io::{Channel, Opcode, Reply, Request};
use rustix::time::{ClockId, clock_gettime};

use super::Shared;
use crate::backend::Ticket;

/// Long enough to catch the next read of a dependent chain without a system call.
const SPIN: Duration = Duration::from_micros(20);
const YIELD: Duration = Duration::from_micros(250);
/// An idle server must answer within 2 ms. It sleeps for nearly all of that, because a waking costs 30 µs in a VM.
const LONGEST_SLEEP: Duration = Duration::from_micros(1650);
/// How long a doorbell may go unheard while storage is being waited for.
const STORAGE_WAIT: Duration = Duration::from_micros(100);

/// Load is judged over a short time when it is all copying, and over a long one when a drive's bursts are in it.
const SHORT_LOOK: Duration = Duration::from_micros(250);
const LONG_LOOK: Duration = Duration::from_millis(20);
const LOOK_BEFORE_LEAVING: Duration = Duration::from_millis(4);
/// Reading the thread's clock is a system call, which an idle server can seldom afford.
const REPORT_WHEN_IDLE: Duration = Duration::from_millis(100);

pub(super) fn spawn(shared: &Arc<Shared>, place: usize) -> io::Result<()> {
    let shared = shared.clone();
    let serve = move || {
        if catch_unwind(AssertUnwindSafe(|| Worker::new(&shared, place).run())).is_err() {
            shared.crew.dismiss();
            (shared.on_death)();
            // The back end may have left transfers in flight, so their memory can never be reused.
            std::mem::forget(shared.clone());
        }
        // Whoever waits for this thread can count on its files and mappings having been let go.
        let crew = shared.crew.clone();
        drop(shared);
        crew.leave();
    };
    gpusluice_fork::spawn("sluice-queues", serve).map(drop)
}

struct Worker<'a> {
    shared: &'a Arc<Shared>,
    place: usize,
    channel: Box<dyn Channel + 'a>,
    requests: Vec<Request>,
    replies: Vec<Reply>,
    in_flight: usize,
    look: Look,
    cpu_nanoseconds: u64,
    reported: Instant,
}

/// The load since some moment at which `active` threads were serving.
struct Look {
    since: Instant,
    active: usize,
    busy: Duration,
    commands: usize,
    /// Those that storage answered later.
    from_storage: usize,
    saw_storage: bool,
}

impl Look {
    fn new(active: usize) -> Self {
        Self { since: Instant::now(), active, busy: Duration::ZERO, commands: 0, from_storage: 0, saw_storage: false }
    }
}

impl<'a> Worker<'a> {
    fn new(shared: &'a Arc<Shared>, place: usize) -> Self {
        let mut channel = shared.backend.channel();
        // SAFETY: the gate keeps the region, and outlives this worker.
        unsafe { channel.expect_memory(shared.gate.staging()) };
        let (requests, replies) = (Vec::new(), Vec::new());
        Self {
            shared,
            place,
            channel,
            requests,
            replies,
            in_flight: 0,
            look: Look::new(0),
            cpu_nanoseconds: 0,
            reported: Instant::now(),
        }
    }

    fn run(mut self) {
        let shared = self.shared;
        while shared.crew.wait_for_turn(self.place) {
            self.serve();
            while self.in_flight != 0 {
                self.collect(LONGEST_SLEEP);
            }
            self.report_cpu_time();
        }
    }

    /// Until this thread is no longer among the active ones.
    fn serve(&mut self) {
        let shared = self.shared;
        let mut last_work = Instant::now();
        self.look = Look::new(0);
        loop {
            let (active, started) = (shared.crew.active(), Instant::now());
            if self.place >= active {
                return;
            }
            let edge = |place| shared.rings.len() * place / active;
            let mut work = 0;
            for ring in shared.rings[edge(self.place)..edge(self.place + 1)].iter().filter(|ring| ring.has_news()) {
                let taken = ring.take(|command, ticket| match shared.gate.admit(command, ticket) {
                    Ok(request) => self.requests.push(request),
                    Err(status) => self.replies.push(Reply {
                        tag: ticket.tag(),
                        opcode: Opcode::Read,
                        range: 0..0,
                        outcome: Err(status.into_error()),
                    }),
                }) as usize;
                self.in_flight += taken;
                // SAFETY: the gate has checked the memory and keeps it, and `run` waits for every reply.
                unsafe { self.channel.start(&mut self.requests, &mut self.replies) };
                self.post();
                work += taken;
            }
            self.look.commands += work;
            if self.in_flight != 0 {
                self.look.saw_storage = true;
                work += self.collect(Duration::ZERO);
            }
            if work != 0 {
                last_work = Instant::now();
                self.look.busy += last_work - started;
            } else if self.rest(started - last_work) {
                last_work = Instant::now();
            }
            self.judge(active, last_work.max(started));
        }
    }

    fn collect(&mut self, patience: Duration) -> usize {
        self.channel.collect(1, patience, &mut self.replies);
        self.look.from_storage += self.replies.len();
        self.post()
    }

    fn post(&mut self) -> usize {
        let queue_of = |reply: &Reply| usize::from(Ticket::of(reply.tag).queue);
        for replies in self.replies.chunk_by(|a, b| queue_of(a) == queue_of(b)) {
            self.shared.rings[queue_of(&replies[0])].post(replies);
        }
        self.in_flight -= self.replies.len();
        self.replies.drain(..).len()
    }

    /// Whether storage answered meanwhile.
    fn rest(&mut self, idle: Duration) -> bool {
        if self.in_flight != 0 && (idle >= YIELD || self.channel.is_full()) {
            return self.collect((idle / 8).clamp(STORAGE_WAIT, LONGEST_SLEEP)) != 0;
        } else if idle < SPIN {
            std::hint::spin_loop();
        } else if idle < YIELD {
            std::thread::yield_now();
        } else {
            std::thread::sleep((idle / 8).min(LONGEST_SLEEP));
        }
        false
    }

    fn judge(&mut self, active: usize, now: Instant) {
        let (look, age) = (&self.look, now.saturating_duration_since(self.look.since));
        if look.active == active {
            if age < if look.saw_storage { LONG_LOOK } else { SHORT_LOOK } {
                return;
            }
            let load = look.busy.as_secs_f32() / age.as_secs_f32();
            let is_last = self.place + 1 == active && active > 1;
            let wanted = match load {
                // One slow command gains nothing from more threads.
                0.85.. if look.commands > 1 && 2 * look.from_storage <= look.commands => active * 2,
                // Drive-bound load is judged seldom, so grow faster. Leave half of the cores to Linux's completions (A2).
                0.85.. if look.commands > 1 => (active * 4).min(self.shared.crew.most() / 2 + 1).max(active),
                _ if age < LOOK_BEFORE_LEAVING && (is_last || look.commands == 0) => return,
                ..0.05 if is_last => active / 2,
                ..0.5 if is_last => active - 1,
                _ => active,
            };
            // Those that are running can do the work, if more slowly.
            let _ = self.shared.crew.resize(active, wanted, |place| spawn(self.shared, place));
            if look.commands != 0 || look.saw_storage || now - self.reported >= REPORT_WHEN_IDLE {
                self.report_cpu_time();
            }
        }
        self.look = Look::new(active);
    }

    fn report_cpu_time(&mut self) {
        self.reported = Instant::now();
        let time = clock_gettime(ClockId::ThreadCPUTime);
        let total = time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64;
        self.shared.crew.add_cpu_time(total - std::mem::replace(&mut self.cpu_nanoseconds, total));
    }
}
