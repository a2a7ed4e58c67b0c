//! The credentials and other options that the program has given for object storage.

use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

/// For each prefix, its options. It is not `Debug`, so that it is never printed.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Keys(Vec<(String, Vec<(String, String)>)>);

static GIVEN: RwLock<Keys> = RwLock::new(Keys(Vec::new()));

/// Sets the options for every URL at or below `prefix`, in place of those of the environment.
///
/// They have the names that `object_store` gives them. Besides, `instance_metadata` set to `true` lets a
/// store that has no other credentials ask the machine's metadata service for some. Worker processes get
/// these options too, but a cluster's only over TLS or loopback.
///
/// ```
/// tidemill_runtime::storage::configure(
///     "s3://weather",
///     [("region", "eu-west-1"), ("access_key_id", "AKIA…"), ("secret_access_key", "…")],
/// );
/// ```
pub fn configure(
    prefix: &str,
    options: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
) {
    let options = options.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    let (prefix, Keys(all)) = (prefix.trim_end_matches('/'), &mut *GIVEN.write());
    all.retain(|(known, _)| known != prefix);
    all.push((prefix.into(), options));
}

impl Keys {
    pub fn given() -> Self {
        GIVEN.read().clone()
    }

    /// Takes the program's, in a worker.
    pub fn install(self) {
        self.0.into_iter().for_each(|(prefix, options)| configure(&prefix, options));
    }

    /// Those of the longest prefix that `url` has.
    #[cfg(feature = "cloud")]
    pub fn of(url: &str) -> Option<Vec<(String, String)>> {
        let covers = |prefix: &str| {
            url.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let Keys(all) = &*GIVEN.read();
        all.iter()
            .filter(|own| covers(&own.0))
            .max_by_key(|own| own.0.len())
            .map(|own| own.1.clone())
    }
}
