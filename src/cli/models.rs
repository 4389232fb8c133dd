//! `draftree models`: the models that have names, what is cached, and what fits. Never goes online.

use std::io::{self, Write};

use anyhow::Result;
use comfy_table::{CellAlignment, Table, presets};

use super::Terminal;
use super::terminal::printable;
use crate::backend::cuda;
use crate::hub::{self, Catalog, Entry, Presence};

/// A rough allowance for caches, state, work space and the CUDA context. `run --dry-run` has the real figure.
const HEADROOM_BYTES: u64 = 1_500_000_000;

/// A device's name and all its memory.
type Room = (String, u64);

pub fn run(terminal: &Terminal) -> Result<()> {
    let catalog = Catalog::load()?;
    let rooms = rooms();
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).set_header(["NAME", "DRAFT", "SIZE", "DOWNLOAD", "FITS", "NOTE"]);
    let mut entries: Vec<_> = catalog.entries().iter().collect();
    entries.sort_by_key(|entry| entry.draft_only);
    for entry in entries {
        table.add_row(row(entry, &catalog, &rooms).map(|cell| printable(&cell.replace(['\n', '\t'], " "))));
    }
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        column.set_cell_alignment(if matches!(index, 2 | 3) { CellAlignment::Right } else { CellAlignment::Left });
    }
    writeln!(io::stdout(), "{}", table.trim_fmt())?;

    let rooms: Vec<_> = rooms.iter().map(|(name, bytes)| format!("{name} ({})", gigabytes(Some(*bytes)))).collect();
    let (rooms, headroom) = (rooms.join(", "), gigabytes(Some(HEADROOM_BYTES)));
    terminal.say(&format!("\nSizes include the draft. FITS leaves {headroom} spare on {rooms}."));
    if let Some(path) = Catalog::user_file() {
        terminal.say(&format!("Add your own in {}.", path.display()));
    }
    Ok(())
}

fn row(entry: &Entry, catalog: &Catalog, rooms: &[Room]) -> [String; 6] {
    let mut pair = vec![entry.presence()];
    if let Some(partner) = &entry.partner {
        pair.push(match catalog.get(partner) {
            Some(listed) => listed.presence(),
            None => hub::look_up(partner).map(|draft| draft.presence()).unwrap_or_default(),
        });
    }
    let total =
        |field: fn(&Presence) -> Option<u64>| pair.iter().try_fold(0, |sum, part| field(part)?.checked_add(sum));
    let bytes = total(|part| part.bytes);
    let cached = pair.iter().all(|part| part.ready);
    let download = if cached { "cached".to_owned() } else { gigabytes(total(|part| part.download_bytes)) };
    let (draft, fits) = match &entry.partner {
        _ if entry.draft_only => ("(is a draft)", "-".to_owned()),
        partner => (partner.as_deref().unwrap_or("-"), bytes.map_or("?".to_owned(), |bytes| fits(bytes, rooms))),
    };
    [entry.name.clone(), draft.to_owned(), gigabytes(bytes), download, fits, entry.note.clone()]
}

fn fits(bytes: u64, rooms: &[Room]) -> String {
    let large_enough = rooms.iter().filter(|(_, room)| bytes <= room.saturating_sub(HEADROOM_BYTES));
    let names: Vec<_> = large_enough.map(|(name, _)| name.as_str()).collect();
    if names.is_empty() { "no".to_owned() } else { names.join(", ") }
}

fn rooms() -> Vec<Room> {
    let cards = cuda::cards().unwrap_or_default().into_iter();
    // SAFETY: `sysconf` has no preconditions.
    let [pages, page_bytes] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
    let host = ("cpu".to_owned(), pages.max(0) as u64 * page_bytes.max(0) as u64);
    cards.map(|card| (format!("cuda:{}", card.ordinal), card.memory_bytes)).chain([host]).collect()
}

fn gigabytes(bytes: Option<u64>) -> String {
    bytes.map_or("?".to_owned(), |bytes| format!("{:.2} GB", bytes as f64 / 1e9))
}
