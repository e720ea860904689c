//! A file of a plain web server, a presigned URL, the Hugging Face hub or WebHDFS.

use std::io::ErrorKind;
use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, stream};
use gpusluice_fork::Mutex;
use http::HeaderMap;
use http::header::{ACCEPT_ENCODING, CONTENT_RANGE, ETAG, HeaderName, IF_MATCH, LAST_MODIFIED, LOCATION, RANGE};
use reqwest::{Response, Url};

use crate::connection::{Body, Connection, Identity, LONGEST_WHOLE, header_text};
use crate::failure::{Failure, Result};
use crate::options::{Options, header};

const MOST_REDIRECTS: usize = 10;

pub(crate) struct WebFile {
    /// They go only to the host that the user named.
    headers: HeaderMap,
    hub: Option<HubFile>,
    urls: Mutex<Urls>,
}

#[derive(Clone)]
struct Urls {
    named: Url,
    /// Where that has led. Asking the first for each range would take a round trip more, and use up the hub's allowance.
    target: Option<Url>,
    /// The hub's, once it has said.
    commit: Option<String>,
}

struct HubFile {
    endpoint: Url,
    repository: String,
    file: String,
}

impl HubFile {
    fn url_at(&self, revision: &str) -> Url {
        let (mut url, parts) = (self.endpoint.clone(), self.repository.split('/').chain(["resolve", revision]));
        _ = url.path_segments_mut().map(|mut path| _ = path.pop_if_empty().extend(parts.chain(self.file.split('/'))));
        url
    }
}

fn parse(url: &str) -> Result<Url> {
    Url::parse(url).map_err(|error| Failure::Invalid(format!("it is not a valid URL: {error}")))
}

impl WebFile {
    pub(crate) fn new(url: &str, options: &Options) -> Result<Self> {
        options.allow_only(&[])?;
        Ok(Self::at(parse(url)?, options.headers()?, None))
    }

    fn at(named: Url, headers: HeaderMap, hub: Option<HubFile>) -> Self {
        Self { headers, hub, urls: Mutex::new(Urls { named, target: None, commit: None }) }
    }

    /// `path` is `[datasets/]org/name[@revision]/file`.
    pub(crate) fn of_hub(path: &str, options: &Options) -> Result<Self> {
        options.allow_only(&["token", "endpoint"])?;
        let parts = if path.starts_with("datasets/") || path.starts_with("spaces/") { 3 } else { 2 };
        let (end, _) =
            path.match_indices('/').nth(parts - 1).ok_or_else(|| Failure::Missing("it names no file".into()))?;
        let (repository, revision) = path[..end].split_once('@').unwrap_or((&path[..end], "main"));
        let endpoint =
            parse(options.get("endpoint").or(options.variable("HF_ENDPOINT")).unwrap_or("https://huggingface.co"))?;
        let (hub, mut headers) =
            (HubFile { endpoint, repository: repository.into(), file: path[end + 1..].into() }, options.headers()?);
        headers.extend(
            hub_token(options).map(|token| header("authorization", &format!("Bearer {}", token.trim()))).transpose()?,
        );
        Ok(Self::at(hub.url_at(&revision.replace("%2F", "/")), headers, Some(hub)))
    }

    pub(crate) fn origin(&self) -> String {
        self.urls.lock().named.origin().ascii_serialization()
    }

    /// Its URL at the commit that was opened, if it is the hub's.
    pub(crate) fn url_of_commit(&self) -> Option<String> {
        let (HubFile { repository, file, .. }, urls) = (self.hub.as_ref()?, self.urls.lock());
        Some(format!("hf://{repository}@{}/{file}", urls.commit.as_ref()?))
    }

    /// Gives the first answer that is no redirect.
    async fn follow(&self, connection: &Connection, mut url: Url, own: &[(HeaderName, String)]) -> Result<Response> {
        for _ in 0..MOST_REDIRECTS {
            let named = self.urls.lock().named.clone();
            let is_named = url.origin() == named.origin();
            if is_named && url.username().is_empty() {
                _ = url.set_username(named.username()).and(url.set_password(named.password()));
            }
            let headers = if is_named { self.headers.clone() } else { HeaderMap::new() };
            let request = connection.client.get(url.clone()).headers(headers).header(ACCEPT_ENCODING, "identity");
            let request = own.iter().fold(request, |request, (name, value)| request.header(name, value));
            let response = connection.send(request.build()?, 0).await?;
            if let Some((hub, commit)) =
                self.hub.as_ref().zip(header_text(&response, "x-repo-commit")).filter(|_| is_named)
            {
                let urls = &mut *self.urls.lock();
                urls.named = hub.url_at(urls.commit.get_or_insert_with(|| commit.into()));
            }
            let Some(next) = header_text(&response, LOCATION.as_str()).filter(|_| response.status().is_redirection())
            else {
                return connection.require_success(response).await;
            };
            let next = url.join(next).ok().filter(|next| next.scheme() == "https" || next.scheme() == url.scheme());
            url = next.ok_or_else(|| Failure::Other("the server redirects to an invalid or less secure URL".into()))?;
        }
        Err(Failure::Other("the server redirects without end".into()))
    }

    /// The start of `range`, or at first all of a short file whose server has no ranges.
    pub(crate) async fn get(
        &self,
        connection: &Connection,
        range: Range<u64>,
        opened: Option<&Identity>,
    ) -> Result<(Identity, Body)> {
        let Urls { named, target, .. } = self.urls.lock().clone();
        if named.path().starts_with("/webhdfs/v1/") {
            return self.get_from_hdfs(connection, named, range).await;
        }
        let mut headers = vec![(RANGE, format!("bytes={}-{}", range.start, range.end - 1))];
        // A weak tag or a time is only compared afterwards.
        headers
            .extend(opened.and_then(|it| it.tag.clone()).filter(|tag| tag.starts_with('"')).map(|tag| (IF_MATCH, tag)));
        let response = match (self.follow(connection, target.clone().unwrap_or(named.clone()), &headers).await, target)
        {
            (Err(Failure::Refused(_) | Failure::Missing(_) | Failure::Status(_)), Some(_)) => {
                self.urls.lock().target = None;
                return Err(Failure::transient(
                    "the URL to which the server redirects has expired",
                    ErrorKind::PermissionDenied,
                ));
            }
            (Err(Failure::PastEnd), _) if opened.is_none() => {
                return Ok((Identity { len: 0, tag: None }, stream::empty().boxed()));
            }
            (result, _) => result?,
        };
        if (response.url().origin(), response.url().path()) != (named.origin(), named.path()) {
            self.urls.lock().target = Some(response.url().clone());
        }
        let tag =
            header_text(&response, ETAG.as_str()).or(header_text(&response, LAST_MODIFIED.as_str())).map(String::from);
        if !matches!(response.status().as_u16(), 200 | 206) {
            return Err(Failure::Status(response.status().as_u16().to_string()));
        }
        // Some servers send a range under 200.
        if response.status() == 200
            && sent_range(&response).is_none_or(|(sent, len)| sent == (0..len) && len > range.end)
        {
            let whole = if opened.is_none() { connection.whole(response, LONGEST_WHOLE).await? } else { None };
            let whole = whole.ok_or(Failure::IgnoresRange)?;
            return Ok((Identity { len: whole.len() as u64, tag }, stream::iter([Ok(whole)]).boxed()));
        }
        let (sent, len) =
            sent_range(&response).ok_or_else(|| Failure::Other("the server's Content-Range is not valid".into()))?;
        if sent.start != range.start || sent.end > range.end.min(len) {
            return Err(Failure::Other(format!("the server sent the bytes {sent:?} when asked for {range:?}")));
        }
        Ok((Identity { len, tag }, body_of(response)))
    }

    /// An answer does not say which version it is of, so that is asked once it has begun.
    async fn get_from_hdfs(&self, connection: &Connection, named: Url, range: Range<u64>) -> Result<(Identity, Body)> {
        let url = |pairs: &[(&str, String)]| {
            let (mut url, kept) =
                (named.clone(), named.query_pairs().filter(|(name, _)| !["op", "offset", "length"].contains(&&**name)));
            url.query_pairs_mut().clear().extend_pairs(kept).extend_pairs(pairs);
            url
        };
        let read = [
            ("op", "OPEN".into()),
            ("offset", range.start.to_string()),
            ("length", (range.end - range.start).to_string()),
        ];
        let response = self.follow(connection, url(&read), &[]).await?;
        let status =
            connection.in_memory(self.follow(connection, url(&[("op", "GETFILESTATUS".into())]), &[]).await?).await?;
        let status =
            serde_json::from_slice::<serde_json::Value>(status.body()).unwrap_or_default()["FileStatus"].clone();
        let len =
            status["length"].as_u64().ok_or_else(|| Failure::Other("the server gives no length for it".into()))?;
        Ok((
            Identity { len, tag: Some(format!("{} {}", status["fileId"], status["modificationTime"])) },
            body_of(response),
        ))
    }
}

fn body_of(response: Response) -> Body {
    response.bytes_stream().map_err(Failure::from).boxed()
}

/// From `Content-Range`: the bytes that follow, and the file's length.
fn sent_range(response: &Response) -> Option<(Range<u64>, u64)> {
    let (range, len) = header_text(response, CONTENT_RANGE.as_str())?.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    Some((first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?, len.parse().ok()?))
}

/// From where huggingface_hub keeps it.
fn hub_token(options: &Options) -> Option<String> {
    let home = || {
        options
            .variable("HF_HOME")
            .map(String::from)
            .or(options.variable("HOME").map(|home| format!("{home}/.cache/huggingface")))
    };
    let path = || options.variable("HF_TOKEN_PATH").map(String::from).or(home().map(|home| format!("{home}/token")));
    let stored = || options.variable("HF_TOKEN").map(String::from).or_else(|| std::fs::read_to_string(path()?).ok());
    options
        .get("token")
        .map(String::from)
        .or_else(|| stored().filter(|_| !options.is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN")))
}
