//! What `--dry-run` prints in place of a plan while the models have not been downloaded.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::DecimalBytes;

use super::print_json;
use super::terminal::printable;
use crate::decode::Budget;
use crate::engine::Setup;
use crate::hub::{self, Download};
use crate::support::Monitor;

/// Lists what a run would download, and returns whether there is anything.
pub fn report_downloads(setup: &Setup, json: bool, monitor: &dyn Monitor) -> Result<bool> {
    let draft = if setup.budget == Budget::Nodes(0) { Some("none") } else { setup.draft.as_deref() };
    let downloads = hub::downloads(&setup.model, draft, monitor)?;
    if downloads.is_empty() {
        return Ok(false);
    }
    if json {
        print_json(&serde_json::json!({ "downloads": downloads }))?;
    } else {
        writeln!(io::stdout(), "A run would download:")?;
        for Download { source, bytes } in &downloads {
            let size = bytes.map_or("?".to_owned(), |bytes| DecimalBytes(bytes).to_string());
            writeln!(io::stdout(), "{size:>10}  {}", printable(source))?;
        }
    }
    monitor.notice("the memory plan needs these files; `draftree pull` fetches them");
    Ok(true)
}
