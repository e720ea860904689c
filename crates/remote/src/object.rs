//! One version of a remote object, and fetching ranges of it.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::TryStreamExt;
use gpusluice_fork::{Mutex, PerProcess};
use gpusluice_io::remote::{Address, Traffic};
use object_store::path::Path;
use tokio::sync::{OnceCell, OwnedSemaphorePermit};
use tokio::time::timeout;

use crate::bucket::{Bucket, Cloud};
use crate::connection::{Body, Connection, Identity, Tally, log_once};
use crate::failure::{Failure, Result};
use crate::options::Options;
use crate::stretches::{Handovers, Link};
use crate::web::WebFile;

/// Opening an object reads this much of it, which is most formats' header.
const HEAD_BYTES: u64 = 64 << 10;
/// After this long, a server's keys and settings are looked for again.
const SERVER_LIFE: Duration = Duration::from_secs(300);
/// A server that keeps a step waiting this long may have all its workers held by long GETs, which wait for that step.
const BLOCKED_AFTER: Duration = Duration::from_secs(2);

/// Where an object is. It holds no connection, so a forked child can use it.
pub(crate) struct Place {
    pub(crate) kind: Kind,
    options: Options,
}

pub(crate) enum Kind {
    Bucket { cloud: Cloud, name: String, key: Path },
    Web(Box<WebFile>),
}

#[derive(Clone)]
pub(crate) enum Server {
    Bucket(Arc<Bucket>),
    Web(Arc<Connection>),
}

impl Server {
    pub(crate) fn connection(&self) -> &Connection {
        match self {
            Self::Bucket(bucket) => &bucket.connection,
            Self::Web(connection) => connection,
        }
    }
}

impl Place {
    /// A library for paths may have made one slash of two.
    pub(crate) fn of(Address { url, options, .. }: Address) -> Result<Self> {
        let (options, (scheme, rest)) = (Options::new(options), url.trim_start().split_once(':').unwrap_or_default());
        let (scheme, rest) = (scheme.to_ascii_lowercase(), rest.trim_start_matches('/'));
        let in_bucket = |cloud| {
            let (name, key) = rest.split_once('/').unwrap_or((rest, ""));
            if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
                return Err(Failure::Invalid("it names no valid bucket; keys belong in storage_options".into()));
            }
            let unusable = |_| {
                Failure::Invalid(
                    "an object's name cannot have `//`, `.` or `..` as a part, or a control character".into(),
                )
            };
            Ok(Kind::Bucket { cloud, name: name.into(), key: Path::parse(key).map_err(unusable)? })
        };
        let kind = match scheme.as_str() {
            "s3" => in_bucket(Cloud::S3)?,
            "gs" => in_bucket(Cloud::Google)?,
            "az" => in_bucket(Cloud::Azure)?,
            "hf" => Kind::Web(WebFile::of_hub(rest, &options)?.into()),
            _ => Kind::Web(WebFile::new(&format!("{scheme}://{rest}"), &options)?.into()),
        };
        Ok(Self { kind, options })
    }

    /// Objects of one server and the same options share its connections, its keys and its limiter.
    pub(crate) async fn server(&self) -> Result<Server> {
        type Servers = HashMap<(Option<Cloud>, String, Options), (Instant, Arc<OnceCell<Server>>)>;
        static SERVERS: PerProcess<Mutex<Servers>> = PerProcess::new();
        let key = match &self.kind {
            Kind::Bucket { cloud, name, .. } => (Some(*cloud), name.clone(), self.options.clone()),
            Kind::Web(file) => (None, file.origin(), self.options.clone()),
        };
        let cell = {
            let mut servers = SERVERS.get().lock();
            servers.retain(|_, (since, _)| since.elapsed() < SERVER_LIFE);
            servers.entry(key).or_insert_with(|| (Instant::now(), Arc::default())).1.clone()
        };
        let connect = || async {
            Ok(match &self.kind {
                Kind::Bucket { cloud, name, .. } => {
                    Server::Bucket(Bucket::connect(*cloud, name, &self.options).await?.into())
                }
                Kind::Web(_) => Server::Web(Connection::new(&self.options)?.into()),
            })
        };
        cell.get_or_try_init(connect).await.cloned()
    }

    /// For what only a bucket can do.
    pub(crate) async fn in_bucket(&self) -> Result<(Arc<Bucket>, Path)> {
        match (&self.kind, self.server().await?) {
            (Kind::Bucket { key, .. }, Server::Bucket(bucket)) => Ok((bucket, key.clone())),
            _ => Err(Failure::Invalid("only s3://, gs:// and az:// can be listed or written".into())),
        }
    }

    async fn get(&self, server: &Server, range: Range<u64>, opened: Option<&Identity>) -> Result<(Identity, Body)> {
        match (&self.kind, server) {
            (Kind::Bucket { key, .. }, _) if key.is_root() => Err(Failure::Missing("it names only a bucket".into())),
            (Kind::Bucket { key, .. }, Server::Bucket(bucket)) => bucket.get(key, range, opened).await,
            (Kind::Web(file), _) => file.get(server.connection(), range, opened).await,
            _ => unreachable!("a bucket's server is a bucket"),
        }
    }
}

pub(crate) struct Object {
    pub(crate) place: Place,
    pub(crate) identity: Identity,
    /// Its first bytes.
    pub(crate) head: Vec<u8>,
    pub(crate) tally: Arc<Tally>,
    pub(crate) allows_long_gets: bool,
}

/// A GET whose body has not all been taken.
pub(crate) struct OpenGet {
    body: Body,
    /// Received, and not yet taken.
    held: Bytes,
    /// Where the body will end, in the object.
    end: u64,
    _place: Option<OwnedSemaphorePermit>,
}

impl Object {
    pub(crate) async fn open(place: Place) -> Result<Self> {
        let (server, tally) = (place.server().await?, Arc::<Tally>::default());
        let first = || async {
            let ((identity, mut body), mut head) = (place.get(&server, 0..HEAD_BYTES, None).await?, Vec::new());
            while let Some(bytes) = server.connection().unless_stalled(body.try_next()).await?? {
                let is_long = head.len() as u64 >= HEAD_BYTES;
                head.extend_from_slice(&bytes);
                if is_long || head.len() as u64 > identity.len {
                    return Err(too_long());
                }
            }
            Ok((identity, head))
        };
        let (identity, head) = server.connection().retrying((&tally, HEAD_BYTES), first).await?;
        Ok(Self { place, identity, head, tally, allows_long_gets: server.connection().limiter.allows_long_gets() })
    }

    pub(crate) async fn require_current(&self) -> Result<()> {
        let server = self.place.server().await?;
        let (now, _) = server.connection().retrying((&self.tally, 1), || self.place.get(&server, 0..1, None)).await?;
        (now == self.identity).then_some(()).ok_or(Failure::Changed)
    }

    /// Gives `take` the bytes of `range` in order, each with its offset. A body that is cut is resumed where it ended.
    pub(crate) async fn fetch(
        &self,
        range: Range<u64>,
        link: Link,
        tally: &Tally,
        take: impl Fn(u64, &[u8]),
    ) -> Result<()> {
        let (server, next) = (self.place.server().await?, AtomicU64::new(range.start));
        let (connection, len) = (server.connection(), range.end - range.start);
        let read = |get: OpenGet| async {
            match get.take_until(range.end, &next, connection, &take).await {
                // The connection broke after the last byte.
                Err(Failure::Transient { .. }) if next.load(Relaxed) == range.end => Ok(None),
                result => result,
            }
        };
        let stretch_end = link.later.as_ref().map(|(_, end)| *end);
        let attempt = || async {
            let (end, _place) =
                stretch_end.and_then(|end| Some((end, connection.limiter.admit_long_get(len)?))).unzip();
            let end = end.unwrap_or(range.end);
            let answer = self.place.get(&server, next.load(Relaxed)..end, Some(&self.identity));
            let answer = match &link.handovers {
                Some(handovers) => unblocking(answer, connection, handovers).await,
                None => answer.await,
            };
            match answer {
                Ok((identity, body)) if identity == self.identity => {
                    read(OpenGet { body, held: Bytes::new(), end, _place }).await
                }
                Ok(_) | Err(Failure::PastEnd) => Err(Failure::Changed),
                Err(failure) => Err(failure),
            }
        };
        let anew = || connection.resuming((tally, len), attempt, || next.load(Relaxed));
        let earlier = match link.earlier {
            // Where the steps of two stretches have been joined, it ends too soon.
            Some(earlier) => earlier.await.ok().filter(|get| get.end >= range.end),
            None => None,
        };
        let rest = match earlier {
            None => anew().await,
            Some(get) => match read(get).await {
                Err(Failure::Transient { cause, .. }) => {
                    log_once(&cause);
                    tally.add(Traffic { retries: 1, ..Traffic::default() });
                    anew().await
                }
                result => result,
            },
        };
        if let (Some(rest), Some((later, _))) = (rest?.filter(|_| connection.limiter.allows_long_gets()), link.later) {
            _ = later.send(rest);
        }
        Ok(())
    }
}

/// Waits for a step's `answer`. If that is late it gives up the long GETs, which frees the server's workers, and waits on.
async fn unblocking<T>(answer: impl Future<Output = T>, connection: &Connection, handovers: &Handovers) -> T {
    let mut answer = pin!(answer);
    if let Ok(answer) = timeout(BLOCKED_AFTER.min(connection.timeout / 2), &mut answer).await {
        return answer;
    }
    connection.limiter.stop_long_gets();
    handovers.lock().clear();
    answer.await
}

impl OpenGet {
    /// Gives `take` the bytes from `next`, which it moves on, up to `until`. Returns itself if it has more.
    async fn take_until(
        mut self,
        until: u64,
        next: &AtomicU64,
        connection: &Connection,
        take: impl Fn(u64, &[u8]),
    ) -> Result<Option<Self>> {
        loop {
            let at = next.load(Relaxed);
            if self.held.len() as u64 > self.end - at {
                return Err(too_long());
            }
            let bytes = self.held.split_to(self.held.len().min((until - at) as usize));
            take(next.fetch_add(bytes.len() as u64, Relaxed), &bytes);
            let is_done = next.load(Relaxed) == until;
            if is_done && until < self.end {
                return Ok(Some(self));
            }
            match connection.unless_stalled(self.body.try_next()).await?? {
                Some(bytes) => self.held = bytes,
                None if is_done => return Ok(None),
                None => {
                    return Err(Failure::transient(
                        "the server sent fewer bytes than it was asked for",
                        ErrorKind::Other,
                    ));
                }
            }
        }
    }
}

fn too_long() -> Failure {
    Failure::Other("the server sent more bytes than it was asked for".into())
}
