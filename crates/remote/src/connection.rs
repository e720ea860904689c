//! The HTTP client for one server or bucket, with its time limits, its limiter and its retries.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use gpusluice_fork::{Mutex, PerProcess};
use gpusluice_io::remote::Traffic;
use http::header::{RANGE, RETRY_AFTER};
use reqwest::{Certificate, Client, Request, Response};

use crate::failure::{Failure, Result};
use crate::limiter::Limiter;
use crate::options::Options;

const RETRIES: u32 = 8;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// The longest that a server's `Retry-After` is obeyed.
const LONGEST_ASKED_PAUSE: Duration = Duration::from_secs(60);
/// An upload has stalled if it is slower than this many bytes a second.
const SLOWEST_UPLOAD: f64 = 32e3;
/// A cloud's metadata service answers at once, and elsewhere nothing answers there.
const METADATA_HOSTS: [&str; 3] = ["169.254.169.254", "metadata.google.internal", "[fd00:ec2::254]"];
const METADATA_TIME: Duration = Duration::from_secs(1);
/// The most of an answer that is kept in memory, unless it is a range.
pub(crate) const LONGEST_WHOLE: usize = 64 << 20;

pub(crate) type Body = BoxStream<'static, Result<Bytes>>;

/// What tells one version of an object from another.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Identity {
    pub(crate) len: u64,
    /// Its ETag, or else its time.
    pub(crate) tag: Option<String>,
}

/// Counts requests, also for the tally of a larger whole.
#[derive(Debug, Default)]
pub(crate) struct Tally {
    counts: [AtomicU64; 3],
    whole: Option<Arc<Tally>>,
}

impl Tally {
    pub(crate) fn part_of(whole: &Arc<Self>) -> Self {
        Self { whole: Some(whole.clone()), ..Self::default() }
    }

    pub(crate) fn add(&self, traffic @ Traffic { requests, retries, skipped }: Traffic) {
        self.counts
            .iter()
            .zip([requests, retries, skipped])
            .for_each(|(count, more)| _ = count.fetch_add(more, Relaxed));
        self.whole.iter().for_each(|whole| whole.add(traffic));
    }

    pub(crate) fn get(&self) -> Traffic {
        let [requests, retries, skipped] = self.counts.each_ref().map(|count| count.load(Relaxed));
        Traffic { requests, retries, skipped }
    }
}

#[derive(Debug)]
pub(crate) struct Connection {
    pub(crate) client: Client,
    pub(crate) timeout: Duration,
    pub(crate) limiter: Limiter,
    retries: u32,
    retry_statuses: Vec<u16>,
    may_ask_metadata: bool,
}

impl Connection {
    pub(crate) fn new(options: &Options) -> Result<Self> {
        // It fails if the program has chosen another, which does as well.
        #[allow(deprecated, reason = "the provider that replaces it needs cmake to build")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let named = ["AWS_CA_BUNDLE", "CURL_CA_BUNDLE"].into_iter().find_map(|name| options.variable(name));
        let roots = options.get("ca_bundle").or(named).map_or(Ok(Vec::new()), read_certificates)?;
        // Redirects are followed by hand, so that no header goes to another host. HTTP/2 would use one connection.
        let builder = || {
            let builder = Client::builder().user_agent(concat!("gpusluice/", env!("CARGO_PKG_VERSION")));
            builder.redirect(reqwest::redirect::Policy::none()).http1_only().pool_idle_timeout(Duration::from_secs(15))
        };
        // A machine with no certificates can still use plain HTTP.
        let client =
            builder().tls_certs_merge(roots.clone()).build().or_else(|_| builder().tls_certs_only(roots).build())?;
        Ok(Self {
            client,
            timeout: options.timeout()?,
            limiter: Limiter::new(options.number("connections")?),
            retries: options.number("retries")?.unwrap_or(RETRIES),
            retry_statuses: options.retry_statuses()?,
            may_ask_metadata: !options.is_set("AWS_EC2_METADATA_DISABLED") && !options.is_set("NO_GCE_CHECK"),
        })
    }

    /// Gives the answer's head, whatever its status.
    pub(crate) async fn send(&self, request: Request, body_bytes: usize) -> Result<Response> {
        let is_metadata = request.url().host_str().is_some_and(|host| METADATA_HOSTS.contains(&host));
        if is_metadata && !self.may_ask_metadata {
            return Err(Failure::Other("the metadata service is switched off".into()));
        }
        let time = match (is_metadata, request.method().is_safe()) {
            (true, _) => METADATA_TIME,
            (false, true) => self.timeout,
            // A server takes a while to join or copy an object.
            (false, false) => 12 * self.timeout + Duration::from_secs_f64(body_bytes as f64 / SLOWEST_UPLOAD),
        };
        Ok(tokio::time::timeout(time, self.client.execute(request)).await.map_err(|_| Failure::stalled(time))??)
    }

    /// All of an answer's body, or none if it is longer than `most`.
    pub(crate) async fn whole(&self, mut response: Response, most: usize) -> Result<Option<Bytes>> {
        let mut bytes = Vec::new();
        while bytes.len().max(response.content_length().unwrap_or(0) as usize) <= most {
            match self.unless_stalled(response.chunk()).await?? {
                Some(chunk) => bytes.extend_from_slice(&chunk),
                None => return Ok(Some(bytes.into())),
            }
        }
        Ok(None)
    }

    pub(crate) async fn unless_stalled<T>(&self, next: impl Future<Output = T>) -> Result<T> {
        tokio::time::timeout(self.timeout, next).await.map_err(|_| Failure::stalled(self.timeout))
    }

    pub(crate) async fn require_success(&self, response: Response) -> Result<Response> {
        let status = response.status().as_u16();
        if response.status().is_success() {
            return Ok(response);
        }
        let header = |name| header_text(&response, name).map(String::from);
        let (region, pause) = (header("x-amz-bucket-region"), header(RETRY_AFTER.as_str()));
        let body = self.whole(response, 64 << 10).await.ok().flatten().unwrap_or_default();
        let body = String::from_utf8_lossy(&body);
        let code = word_in(&body, "Code");
        let answer = code.map_or(status.to_string(), |code| format!("{status} {code}"));
        let is_elsewhere = matches!(status, 301 | 307) || code == Some("AuthorizationHeaderMalformed");
        let region = region.filter(|region| is_word(region)).or(word_in(&body, "Region").map(String::from));
        Err(match (status, region) {
            (_, Some(region)) if is_elsewhere => Failure::WrongRegion(region),
            _ if self.retry_statuses.contains(&status) || code == Some("RequestTimeout") => {
                let asked = pause.and_then(|seconds| seconds.trim().parse().ok()).map(Duration::from_secs);
                let pause = asked.or(matches!(status, 429 | 503).then_some(Duration::ZERO));
                Failure::Transient { cause: Failure::Status(answer).to_string(), kind: ErrorKind::Other, pause }
            }
            (404 | 410, _) => Failure::Missing(answer),
            (401 | 403, _) => Failure::Refused(answer),
            (412, _) => Failure::Changed,
            (409, _) if code == Some("BlobAlreadyExists") => Failure::Exists,
            (416, _) => Failure::PastEnd,
            _ => Failure::Status(answer),
        })
    }

    /// For a library that makes its own requests. Only a range is left to be streamed.
    pub(crate) async fn answer(&self, request: Request, body_bytes: usize) -> Result<Response> {
        let (is_range, is_head) = (request.headers().contains_key(RANGE), request.method() == http::Method::HEAD);
        let (is_write, is_copy) = (!request.method().is_safe(), request.headers().contains_key("x-amz-copy-source"));
        let response = self.require_success(self.send(request, body_bytes).await?).await?;
        if is_range || is_head {
            return if is_range && response.status() != 206 { Err(Failure::IgnoresRange) } else { Ok(response) };
        }
        let whole = self.in_memory(response).await?;
        is_write.then(|| require_done(&whole, is_copy)).transpose().map(|_| whole.into())
    }

    pub(crate) async fn in_memory(&self, response: Response) -> Result<http::Response<Bytes>> {
        let mut whole = http::Response::new(Bytes::new());
        (*whole.status_mut(), *whole.headers_mut()) = (response.status(), response.headers().clone());
        let body = self.whole(response, LONGEST_WHOLE).await?;
        *whole.body_mut() = body.ok_or_else(|| Failure::Other("the server's answer is too long".into()))?;
        Ok(whole)
    }

    /// Makes a request until it succeeds, fails for good, or has failed too often. `bytes` is how many it moves.
    pub(crate) async fn retrying<T, F: Future<Output = Result<T>>>(
        &self,
        (tally, bytes): (&Tally, u64),
        request: impl Fn() -> F,
    ) -> Result<T> {
        self.resuming((tally, bytes), request, || 0).await
    }

    /// The same, where an attempt that has moved `progress` on does not count as a failure.
    pub(crate) async fn resuming<T, F: Future<Output = Result<T>>>(
        &self,
        (tally, bytes): (&Tally, u64),
        request: impl Fn() -> F,
        progress: impl Fn() -> u64,
    ) -> Result<T> {
        let (mut failures, mut is_retry) = (0, false);
        loop {
            let (permit, before) = (self.limiter.admit().await, progress());
            tally.add(Traffic { requests: 1, retries: is_retry.into(), skipped: 0 });
            let (cause, kind, asked) = match request().await {
                Err(Failure::Transient { cause, kind, pause }) => (cause, kind, pause),
                result => {
                    // A retry may have moved only a part of `bytes`, so its time would mislead the limiter.
                    if result.is_ok() && !is_retry {
                        permit.succeeded(bytes);
                    }
                    return result;
                }
            };
            if asked.is_some() {
                self.limiter.halve();
            }
            drop(permit);
            is_retry = true;
            failures = if progress() > before { 0 } else { failures + 1 };
            if failures > self.retries {
                return Err(Failure::transient(format!("{cause}, in {failures} attempt(s)"), kind));
            }
            log_once(&cause);
            if failures > 0 {
                let own =
                    LONGEST_PAUSE.min(FIRST_PAUSE * (1 << (failures - 1).min(16))).mul_f64(0.5 + fastrand::f64() / 2.0);
                tokio::time::sleep(own.max(asked.unwrap_or_default().min(LONGEST_ASKED_PAUSE))).await;
            }
        }
    }
}

pub(crate) fn header_text<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// S3 sends 200 before it copies or joins an object, and a failure in the body. Azure may copy after it has answered.
fn require_done(answer: &http::Response<Bytes>, is_copy: bool) -> Result<()> {
    let body = String::from_utf8_lossy(answer.body());
    let cause = if body.contains("<Error>") {
        format!("the server answered {} {}", answer.status().as_u16(), word_in(&body, "Code").unwrap_or("Error"))
    } else if is_copy && !body.contains("CopyObjectResult") {
        "the server did not confirm the copy".into()
    } else if answer.headers().get("x-ms-copy-status").is_some_and(|status| status != "success") {
        return Err(Failure::Other("the server has not finished the copy".into()));
    } else {
        return Ok(());
    };
    Err(Failure::transient(cause, ErrorKind::Other))
}

/// Logs each cause once. Only its first three digits, which may be a status, tell it from another: later ones are
/// sizes and ports.
pub(crate) fn log_once(cause: &str) {
    static LOGGED: PerProcess<Mutex<HashSet<String>>> = PerProcess::new();
    let mut digits = 0..;
    let key = cause.chars().filter(|letter| !letter.is_ascii_digit() || digits.next() < Some(3)).collect();
    if LOGGED.get().lock().insert(key) {
        tracing::warn!(target: "gpusluice", "retrying a request: {cause}");
    }
}

fn read_certificates(path: &str) -> Result<Vec<Certificate>> {
    let invalid = |problem: String| Failure::Invalid(format!("cannot read the certificates in {path}: {problem}"));
    let bytes = std::fs::read(path).map_err(|error| invalid(error.to_string()))?;
    let found = Certificate::from_pem_bundle(&bytes).ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| invalid("it has none in PEM".into()))
}

/// The text of an element of an error's XML, if it is a short word. The rest of such a body repeats the request's keys.
fn word_in<'a>(body: &'a str, element: &str) -> Option<&'a str> {
    Some(body.split_once(&format!("<{element}>"))?.1.split_once('<')?.0).filter(|text| is_word(text))
}

fn is_word(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}
