//! Downloads a small file that is no part of a model, whole and into memory.

use anyhow::{Result, ensure};

use super::client::Client;
use super::download::persevere;
use crate::support::Monitor;

/// `address` is a web address, or a path on the hub if it starts with a slash. The caller checks the bytes.
pub fn fetch(address: &str, limit: u64, monitor: &dyn Monitor) -> Result<Vec<u8>> {
    let client = Client::from_environment()?;
    persevere(monitor, |_| {
        let (response, mut bytes) = (client.get_address(address, monitor)?, Vec::new());
        while let Some(chunk) = response.chunk(monitor)? {
            bytes.extend(chunk);
            ensure!(bytes.len() as u64 <= limit, "the server sent more than {limit} bytes");
        }
        Ok(bytes)
    })
}
