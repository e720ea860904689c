//! S3's settings and keys, from the options, the environment, the profiles and the machine's role.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use object_store::CredentialProvider;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use reqsign_aws_core::{
    Credential, DefaultCredentialProvider, DefaultCredentialProviderBuilder, ProcessCredentialProvider, Profile,
    SharedConfig,
};
use reqsign_core::{CommandExecute, CommandOutput, Context, HttpSend, OsEnv, ProvideCredential, SigningCredential};

use crate::connection::Connection;
use crate::failure::{Failure, Result};
use crate::options::{self, Options, is_true, unknown, word};

/// fsspec's names for object_store's.
const ALIASES: [(&str, &str); 5] = [
    ("key", "access_key_id"),
    ("secret", "secret_access_key"),
    ("anon", "skip_signature"),
    ("client_kwargs.endpoint_url", "endpoint"),
    ("client_kwargs.region_name", "region"),
];

/// A profile's process has this many times the option `timeout`, since it may wait for a person to log in.
const TIMEOUTS_A_PROCESS: u32 = 30;

pub(crate) struct Found {
    pub(crate) builder: AmazonS3Builder,
    /// If not, the server's word on the region is taken.
    pub(crate) has_region: bool,
    pub(crate) has_keys: bool,
}

pub(crate) async fn find(options: &Options, connection: &Arc<Connection>) -> Result<Found> {
    let mut builder = AmazonS3Builder::new();
    for (name, value) in options.particular().filter(|(name, _)| *name != "profile") {
        let key = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name, |(_, key)| key);
        builder = builder.with_config(key.parse().map_err(|_| unknown(name))?, value);
    }
    let runner = Runner { limit: options.timeout()? * TIMEOUTS_A_PROCESS };
    let context = Context::new()
        .with_env(OsEnv)
        .with_file_read(reqsign_file_read_tokio::TokioFileRead)
        .with_command_execute(runner)
        .with_crypto(reqsign_crypto_rustcrypto::RustCryptoProvider::new())
        .with_http_send(Sender(connection.clone()));
    let (mut config, mut provider) = (SharedConfig::new(), DefaultCredentialProvider::builder());
    if let Some(profile) = options.get("profile") {
        // A profile that the program names comes before the environment's keys.
        (config, provider) = (config.with_profile(profile), provider.with_profile(profile).no_env());
    }
    let profile = config.load(&context).await.map_err(|error| unusable(&error))?;
    let given = |key| builder.get_config_value(&key);
    let region = given(Key::Region).or(profile.region().map(String::from));
    let endpoint = options.variable("AWS_ENDPOINT_URL_S3").or(profile.endpoint_url()).map(String::from);
    let (endpoint, is_anonymous) =
        (given(Key::Endpoint).or(endpoint), given(Key::SkipSignature).is_some_and(|it| is_true(&it)));
    let is_given = given(Key::AccessKeyId).or(given(Key::SecretAccessKey)).is_some();
    let has_region = given(Key::Region).is_some();
    for (what, key) in [("key", Key::AccessKeyId), ("token", Key::Token)] {
        given(key).map(|text| word(what, &text)).transpose()?;
    }
    let region = region.map(|region| word("region", &region)).transpose()?;
    let endpoint = endpoint.as_deref().map(options::endpoint).transpose()?;
    builder = region.into_iter().fold(builder, AmazonS3Builder::with_region);
    builder = endpoint.into_iter().fold(builder, AmazonS3Builder::with_endpoint);
    if is_given || is_anonymous {
        return Ok(Found { builder, has_region, has_keys: !is_anonymous });
    }
    let (provider, problem_without_keys) = with_one_last_source(provider, options, &profile);
    let keys = Keys { provider: provider.build(), context, known: None.into() };
    let has_keys = keys.current().await?.is_some();
    if let Some(problem) = problem_without_keys.filter(|_| !has_keys) {
        return Err(Failure::Invalid(problem));
    }
    Ok(Found { builder: builder.with_credentials(Arc::new(keys)).with_skip_signature(!has_keys), has_region, has_keys })
}

/// After the stored keys, the library tries a web identity, a process, a container's role and an instance's role. It
/// skips any that fails, and so would sign as somebody else. This keeps only the first of them that is set up.
///
/// The message is the error to give if no keys are found. Without one, requests then go unsigned.
fn with_one_last_source(
    provider: DefaultCredentialProviderBuilder,
    options: &Options,
    profile: &Profile,
) -> (DefaultCredentialProviderBuilder, Option<String>) {
    let (name, is_chosen) = (profile.name(), options.get("profile").is_some());
    let is_set = |variable: &&str| options.variable(variable).is_some();
    if !is_chosen && ["AWS_ROLE_ARN", "AWS_WEB_IDENTITY_TOKEN_FILE"].iter().all(is_set) {
        let problem = "the web identity gives no keys; check AWS_ROLE_ARN and AWS_WEB_IDENTITY_TOKEN_FILE";
        return (provider.no_process().no_ecs().no_imds(), Some(problem.into()));
    }
    let provider = provider.no_web_identity();
    if let Some(command) = profile.get("credential_process") {
        let problem = format!("the credential_process of the profile {name:?} fails or is too slow; run it to see why");
        let process = ProcessCredentialProvider::new().with_command(command);
        return (provider.process(process).no_ecs().no_imds(), Some(problem));
    }
    let (provider, problem) = (provider.no_process(), format!("the profile {name:?} gives no keys; check its name"));
    // A profile may hold only settings, and leave the keys to the machine's role.
    let has_settings = ["region", "endpoint_url", "output"].iter().any(|key| profile.get(key).is_some());
    if name != "default" && !has_settings {
        (provider.no_ecs().no_imds(), Some(problem))
    } else if ["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"].iter().any(is_set) {
        (provider.no_imds(), Some("the container's service for credentials gives no keys".into()))
    } else {
        (provider, is_chosen.then_some(problem))
    }
}

fn unusable(error: &reqsign_core::Error) -> Failure {
    Failure::inside(error, |cause| Failure::Invalid(format!("AWS's profile or credentials cannot be used: {cause}")))
}

#[derive(Debug)]
struct Keys {
    provider: DefaultCredentialProvider,
    context: Context,
    known: tokio::sync::Mutex<Option<Credential>>,
}

impl Keys {
    /// They are fetched again shortly before they expire.
    async fn current(&self) -> Result<Option<Credential>> {
        let mut known = self.known.lock().await;
        let soon = reqsign_core::time::Timestamp::now() + Duration::from_secs(120);
        if !known.as_ref().is_some_and(|known| known.is_valid_at(soon)) {
            *known = self.provider.provide_credential(&self.context).await.map_err(|error| unusable(&error))?;
        }
        Ok(known.clone())
    }
}

#[async_trait::async_trait]
impl CredentialProvider for Keys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let expired =
            || Failure::transient("the keys have expired, and no new ones came", std::io::ErrorKind::PermissionDenied);
        let checked = |keys: Credential| {
            Ok(Arc::new(AwsCredential {
                key_id: word("key", &keys.access_key_id)?,
                secret_key: keys.secret_access_key.trim().into(),
                token: keys.session_token.map(|token| word("token", &token)).transpose()?,
            }))
        };
        let keys = self.current().await.and_then(|keys| keys.ok_or_else(expired)).and_then(checked);
        keys.map_err(|failure| object_store::Error::Generic { store: "S3", source: failure.into() })
    }
}

#[derive(Debug)]
struct Sender(Arc<Connection>);

impl HttpSend for Sender {
    async fn http_send(&self, request: http::Request<Bytes>) -> reqsign_core::Result<http::Response<Bytes>> {
        let answer = async { self.0.in_memory(self.0.send(request.try_into()?, 0).await?).await };
        answer.await.map_err(|failure| reqsign_core::Error::unexpected(failure.to_string()))
    }
}

/// Runs a profile's `credential_process`, and kills it at its time limit or when the call is interrupted.
#[derive(Debug)]
struct Runner {
    limit: Duration,
}

impl CommandExecute for Runner {
    async fn command_execute(&self, program: &str, arguments: &[&str]) -> reqsign_core::Result<CommandOutput> {
        let mut command = tokio::process::Command::new(program);
        let ended = tokio::time::timeout(self.limit, command.args(arguments).kill_on_drop(true).output()).await;
        let failed = |error: std::io::Error| reqsign_core::Error::unexpected(error.to_string());
        let output = ended.unwrap_or_else(|late| Err(late.into())).map_err(failed)?;
        Ok(CommandOutput { status: output.status.code().unwrap_or(-1), stdout: output.stdout, stderr: output.stderr })
    }
}
