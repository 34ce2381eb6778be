//! What Weir asks of every kind of store.

use crate::base::error::Result;

/// Any number of threads may call at once. Every failure is `ErrorKind::Store`.
pub trait Store: Send + Sync {
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>>;
    fn put(&self, key: &str, value: &[u8]) -> Result<()>;
    /// An absent key is not a failure.
    fn delete(&self, key: &str) -> Result<()>;

    /// Puts `value` only if the key is absent, and gives whether it was. Of several callers, one succeeds.
    /// Mooncake's HTTP servers do so only for a key with `rpc_meta` in it.
    fn create(&self, key: &str, value: &[u8]) -> Result<bool>;

    /// Deletes such a key and `companion`, but only while the key holds `value`.
    fn delete_if(&self, key: &str, value: &[u8], companion: &str) -> Result<()>;
}
