//! A bucket of S3, Google Cloud Storage or Azure, through object_store.

use std::ops::Range;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt};
use gpusluice_fork::Mutex;
use http::HeaderMap;
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpResponseBody, HttpService,
};
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::multipart::MultipartStore;
use object_store::path::Path;
use object_store::{ClientOptions, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, RetryConfig};

use crate::aws;
use crate::connection::{Body, Connection, Identity, Tally};
use crate::failure::{Failure, Result};
use crate::options::{Options, endpoint, unknown};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Cloud {
    S3,
    Google,
    Azure,
}

pub(crate) trait Store: ObjectStore + MultipartStore {}

impl<T: ObjectStore + MultipartStore> Store for T {}

pub(crate) struct Bucket {
    pub(crate) connection: Arc<Connection>,
    store: Mutex<Arc<dyn Store>>,
    /// For an S3 bucket whose region the program has not named.
    movable: Option<AmazonS3Builder>,
    /// Why its requests are not signed.
    keyless: Option<String>,
}

/// Gives a builder our client, which also does the retrying.
macro_rules! connected {
    ($builder:expr, $transport:expr) => {
        $builder.with_http_connector($transport).with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
    };
}

/// Builds a store that signs if it finds keys, and gives why not otherwise.
macro_rules! signing_if_possible {
    ($builder:expr, $transport:expr, $options:expr) => {{
        let mut builder = $builder;
        for (name, value) in $options.particular() {
            let key = if name == "anon" { "skip_signature" } else { name };
            (name.ends_with("endpoint") || name.ends_with("base_url")).then(|| endpoint(value)).transpose()?;
            builder = builder.with_config(key.parse().map_err(|_| unknown(name))?, value);
        }
        // Tokens come from other hosts, which must not get the user's headers.
        let keys = connected!(builder.clone(), Transport($transport.0.clone(), HeaderMap::new())).build()?;
        let builder = connected!(builder, $transport).with_credentials(keys.credentials().clone());
        let store = builder.clone().build()?;
        let is_anonymous =
            ["anon", "skip_signature"].iter().any(|name| $options.get(name).is_some_and(crate::options::is_true));
        match if is_anonymous { Ok(()) } else { store.credentials().get_credential().await.map(drop) } {
            Ok(()) => (Arc::new(store) as Arc<dyn Store>, None),
            Err(error) => {
                let why = format!("no keys were found: {}", Failure::from(error));
                (Arc::new(builder.with_skip_signature(true).build()?) as _, Some(why))
            }
        }
    }};
}

impl Bucket {
    pub(crate) async fn connect(cloud: Cloud, name: &str, options: &Options) -> Result<Self> {
        let connection = Arc::new(Connection::new(options)?);
        let (transport, mut movable) = (Transport(connection.clone(), options.headers()?), None);
        let (store, keyless) = match cloud {
            Cloud::S3 => {
                let aws::Found { builder, has_region, has_keys } = aws::find(options, &connection).await?;
                // S3 refuses a header of its own that is not signed.
                let signed = ClientOptions::new().with_default_headers(transport.1.clone());
                let builder = connected!(builder.with_bucket_name(name).with_client_options(signed), transport);
                movable = (!has_region).then(|| builder.clone());
                (Arc::new(builder.build()?) as _, (!has_keys).then(|| "no keys were found".into()))
            }
            Cloud::Google => {
                signing_if_possible!(GoogleCloudStorageBuilder::from_env().with_bucket_name(name), transport, options)
            }
            Cloud::Azure => {
                signing_if_possible!(MicrosoftAzureBuilder::from_env().with_container_name(name), transport, options)
            }
        };
        Ok(Self { connection, store: Mutex::new(store), movable, keyless })
    }

    /// One attempt at a request, in the bucket's own region.
    pub(crate) async fn ask<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        request: impl Fn(Arc<dyn Store>) -> F,
    ) -> Result<T> {
        let store = self.store.lock().clone();
        match (request(store).await.map_err(Failure::from), &self.movable, &self.keyless) {
            (Err(Failure::WrongRegion(region)), Some(builder), _) => {
                let moved: Arc<dyn Store> = Arc::new(builder.clone().with_region(region).build()?);
                *self.store.lock() = moved.clone();
                Ok(request(moved).await?)
            }
            (Err(Failure::Refused(answer)), _, Some(why)) => Err(Failure::Refused(format!("{answer}; {why}"))),
            (result, ..) => result,
        }
    }

    /// The same with retries. `counted` is as for [`Connection::retrying`].
    pub(crate) async fn retrying<T, F: Future<Output = object_store::Result<T>>>(
        &self,
        counted: (&Tally, u64),
        request: impl Fn(Arc<dyn Store>) -> F,
    ) -> Result<T> {
        self.connection.retrying(counted, || self.ask(&request)).await
    }

    /// The part of `range` that the object has.
    pub(crate) async fn get(
        &self,
        key: &Path,
        range: Range<u64>,
        opened: Option<&Identity>,
    ) -> Result<(Identity, Body)> {
        let options = GetOptions::new().with_range(Some(range)).with_if_match(opened.and_then(|it| it.tag.clone()));
        let options = &options;
        match self.ask(|store| async move { store.get_opts(key, options.clone()).await }).await {
            Ok(found) => Ok((identity_of(&found.meta), found.into_stream().map_err(Failure::from).boxed())),
            // An empty object has no ranges.
            Err(failure @ (Failure::PastEnd | Failure::IgnoresRange)) if opened.is_none() => {
                let found = identity_of(&self.ask(|store| async move { store.head(key).await }).await?);
                if found.len == 0 { Ok((found, futures_util::stream::empty().boxed())) } else { Err(failure) }
            }
            Err(failure) => Err(failure),
        }
    }
}

fn identity_of(meta: &ObjectMeta) -> Identity {
    Identity { len: meta.size, tag: meta.e_tag.clone() }
}

/// Our connection as object_store's HTTP client, with the user's own headers.
#[derive(Clone, Debug)]
struct Transport(Arc<Connection>, HeaderMap);

impl HttpConnector for Transport {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.clone()))
    }
}

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> std::result::Result<HttpResponse, HttpError> {
        let (wrapped, len) =
            (|failure: Failure| HttpError::new(HttpErrorKind::Unknown, failure), request.body().content_length());
        let mut request: reqwest::Request =
            request.map(reqwest::Body::wrap).try_into().map_err(Failure::from).map_err(wrapped)?;
        request.headers_mut().extend(self.1.clone());
        let response: http::Response<reqwest::Body> = self.0.answer(request, len).await.map_err(wrapped)?.into();
        Ok(response.map(|body| {
            HttpResponseBody::new(http_body_util::BodyExt::map_err(body, move |error| wrapped(error.into())))
        }))
    }
}
