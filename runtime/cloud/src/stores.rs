//! Finds the store for a URL, and the credentials for the store.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Aws};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as Google};
use object_store::http::HttpBuilder;
use object_store::path::Path;
use object_store::{ClientConfigKey, ClientOptions, ObjectStore, RetryConfig};
use parking_lot::Mutex;
use url::{Position, Url};

use crate::Object;

/// The one option that is not `object_store`'s, and the variable that stands for it.
const INSTANCE_METADATA: [&str; 2] = ["instance_metadata", "TIDEMILL_INSTANCE_METADATA"];
/// So many stores keep their connections.
const STORES_MAX: usize = 32;

type Options = [(String, String)];
type Store = (Arc<dyn ObjectStore>, bool);

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, cause.to_string())
}

fn retries() -> RetryConfig {
    RetryConfig { max_retries: 6, retry_timeout: Duration::from_secs(60), ..RetryConfig::default() }
}

/// A body is read as its task needs it, so a request has no time limit as a whole.
fn client() -> ClientOptions {
    ClientOptions::new().with_timeout_disabled().with_read_timeout(Duration::from_secs(60))
}

/// The caller's options, or else the variables whose names start with `prefix`; and whether to ask for
/// instance metadata.
fn settings<K>(given: Option<&Options>, prefix: &str) -> io::Result<(Vec<(K, String)>, bool)>
where
    K: std::str::FromStr<Err = object_store::Error>,
{
    let is_on = |value: &str| matches!(value.trim(), "1" | "true");
    let Some(given) = given else {
        let own = std::env::vars_os().filter_map(|(name, value)| {
            let name = name.into_string().ok().filter(|name| name.starts_with(prefix))?;
            Some((
                name.to_ascii_lowercase().parse().ok()?,
                value.into_string().ok().filter(|text| !text.is_empty())?,
            ))
        });
        return Ok((
            own.collect(),
            std::env::var(INSTANCE_METADATA[1]).is_ok_and(|value| is_on(&value)),
        ));
    };
    let (ours, theirs): (Vec<_>, Vec<_>) =
        given.iter().partition(|(name, _)| name == INSTANCE_METADATA[0]);
    let theirs =
        theirs.into_iter().map(|(name, value)| Ok((name.parse().map_err(invalid)?, value.clone())));
    Ok((theirs.collect::<io::Result<_>>()?, ours.iter().any(|(_, value)| is_on(value))))
}

fn s3(bucket: &str, given: Option<&Options>) -> io::Result<Store> {
    let (settings, asks_instance) = settings::<Aws>(given, "AWS_")?;
    let has = |keys: &[Aws]| keys.iter().all(|key| settings.iter().any(|(own, _)| own == key));
    // Without any of these, `object_store` would ask the instance-metadata address.
    let is_anonymous = !(asks_instance
        || has(&[Aws::AccessKeyId])
        || has(&[Aws::SecretAccessKey])
        || has(&[Aws::WebIdentityTokenFile, Aws::RoleArn])
        || has(&[Aws::ContainerCredentialsRelativeUri])
        || has(&[Aws::ContainerCredentialsFullUri, Aws::ContainerAuthorizationTokenFile]));
    let is_plain = settings.iter().any(|(key, url)| {
        matches!(key, Aws::Endpoint | Aws::S3Endpoint) && url.starts_with("http://")
    });
    let builder = AmazonS3Builder::new()
        .with_client_options(client().with_allow_http(is_plain))
        .with_retry(retries());
    let mut builder =
        settings.into_iter().fold(builder, |builder, (key, value)| builder.with_config(key, value));
    if is_anonymous {
        builder = builder.with_skip_signature(true);
    }
    Ok((Arc::new(builder.with_bucket_name(bucket).build().map_err(invalid)?), is_anonymous))
}

fn google(bucket: &str, given: Option<&Options>) -> io::Result<Store> {
    let (settings, asks_instance) = settings::<Google>(given, "GOOGLE_")?;
    let login = std::env::home_dir()
        .map(|home| home.join(".config/gcloud/application_default_credentials.json"));
    let is_key = |key: &Google| {
        matches!(
            key,
            Google::ServiceAccount
                | Google::ServiceAccountKey
                | Google::ApplicationCredentials
                | Google::BearerToken
        )
    };
    let is_anonymous = !(asks_instance
        || settings.iter().any(|(key, _)| is_key(key))
        || login.is_some_and(|path| path.exists()));
    let is_plain =
        settings.iter().any(|(key, url)| *key == Google::BaseUrl && url.starts_with("http://"));
    let builder = GoogleCloudStorageBuilder::new()
        .with_client_options(client().with_allow_http(is_plain))
        .with_retry(retries());
    let mut builder =
        settings.into_iter().fold(builder, |builder, (key, value)| builder.with_config(key, value));
    if is_anonymous {
        builder = builder.with_skip_signature(true);
    }
    Ok((Arc::new(builder.with_bucket_name(bucket).build().map_err(invalid)?), is_anonymous))
}

fn web(root: &str, given: Option<&Options>) -> io::Result<Store> {
    let settings = settings::<ClientConfigKey>(Some(given.unwrap_or_default()), "")?.0;
    let options = client().with_allow_http(root.starts_with("http://"));
    let options =
        settings.into_iter().fold(options, |options, (key, value)| options.with_config(key, value));
    let builder =
        HttpBuilder::new().with_url(root).with_client_options(options).with_retry(retries());
    Ok((Arc::new(builder.build().map_err(invalid)?), false))
}

impl Object {
    /// What is at `url`. Its store has the `given` options, or else those of the environment.
    ///
    /// # Errors
    /// If the URL or an option is not valid.
    pub fn at(url: &str, given: Option<&Options>) -> io::Result<Self> {
        type Known = (String, Option<Vec<(String, String)>>, Store);
        static STORES: Mutex<Vec<Known>> = Mutex::new(Vec::new());

        let (scheme, rest) = url.split_once("://").ok_or_else(|| invalid("it is not a URL"))?;
        let (root, key) = match scheme {
            "s3" | "gs" => {
                let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
                (format!("{scheme}://{bucket}"), Path::parse(key))
            }
            _ => match Url::parse(url).map_err(invalid)? {
                // A query, such as a signature, belongs to the one object.
                url if url.query().is_some() => (url.into(), Ok(Path::default())),
                url => (url[..Position::BeforePath].into(), Path::from_url_path(url.path())),
            },
        };
        let mut stores = STORES.lock();
        let known =
            stores.iter().position(|(own, options, _)| *own == root && options.as_deref() == given);
        let store = match (known, root.split_once("://")) {
            (Some(at), _) => stores.remove(at).2,
            (None, Some(("s3", bucket))) => s3(bucket, given)?,
            (None, Some(("gs", bucket))) => google(bucket, given)?,
            (None, _) => web(&root, given)?,
        };
        stores.truncate(STORES_MAX - 1);
        stores.insert(0, (root, given.map(Vec::from), store.clone()));
        Ok(Self { store: store.0, key: key.map_err(invalid)?, is_anonymous: store.1 })
    }
}
