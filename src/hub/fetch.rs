//! Downloads a small file that is no part of a model, whole and into memory.

use anyhow::Result;

use super::client::Client;
use super::retry::retry;
use crate::support::Monitor;

/// `address` is a web address, or a path on the hub if it starts with a slash. The caller checks the bytes.
pub fn fetch(address: &str, limit: u64, monitor: &dyn Monitor) -> Result<Vec<u8>> {
    let client = Client::from_environment()?;
    retry(monitor, |_| client.get_address(address, monitor)?.bytes(limit, monitor))
}
