//! `draftree models`: the models that have names, what is cached, and what fits. Never goes online.

use std::io::{self, Write};

use anyhow::Result;
use indicatif::DecimalBytes;
use serde::Serialize;
use serde_json::json;

use super::terminal::{output_width, printable};
use super::{Terminal, card_advice, print_json};
use crate::backend::cuda;
use crate::hub::{self, Catalog, Entry, Presence};
use crate::support::layout::{self, Grid, UNLIMITED};

/// A rough allowance for caches, state, work space and the CUDA context. `run --dry-run` has the real figure.
const HEADROOM_BYTES: u64 = 1_500_000_000;

#[derive(clap::Args)]
pub struct Arguments {
    /// List all that is cached, with its size on disk, in place of the known models
    #[arg(long)]
    cached: bool,
    #[command(flatten)]
    format: ListArguments,
}

/// The arguments of `draftree list`, which is Ollama's name for `models --cached`.
#[derive(clap::Args)]
pub struct ListArguments {
    /// Print one JSON document
    #[arg(long)]
    json: bool,
}

/// A device's name and all its memory.
type Room = (String, u64);

/// An entry of the catalog together with its draft. What is not known is `None`.
#[derive(Serialize)]
struct Offer<'a> {
    name: &'a str,
    draft_only: bool,
    draft: Option<&'a str>,
    bytes: Option<u64>,
    download_bytes: Option<u64>,
    cached: bool,
    /// The devices that could hold it whole.
    fits: Option<Vec<&'a str>>,
    note: &'a str,
}

/// An offer, as its cells show it.
struct Listed {
    name: String,
    draft_only: bool,
    draft: String,
    size: String,
    download: String,
    fits: String,
    note: String,
}

pub fn run(arguments: &Arguments, terminal: &Terminal) -> Result<()> {
    if arguments.cached {
        return list_cached(&arguments.format, terminal);
    }
    let (catalog, rooms, width) = (Catalog::load()?, rooms(), output_width());
    let mut offers: Vec<_> = catalog.entries().iter().map(|entry| Offer::new(entry, &catalog, &rooms)).collect();
    offers.sort_by_key(|offer| offer.draft_only);
    if arguments.format.json {
        let devices = Vec::from_iter(rooms.iter().map(|(name, bytes)| json!({"name": name, "memory_bytes": bytes})));
        return Ok(print_json(
            &json!({"models": offers, "devices": devices, "headroom_bytes": HEADROOM_BYTES, "advice": card_advice::ADVICE}),
        )?);
    }
    let entries: Vec<_> = offers.iter().map(Listed::new).collect();
    let wide = wide_table(&entries);
    writeln!(io::stdout(), "{}", if layout::fits(&wide, width) { wide } else { narrow_tables(&entries, width) })?;

    let advice = card_advice::describe(rooms.iter().filter(|(name, _)| name != "cpu").map(|&(_, bytes)| bytes));
    let rooms: Vec<_> = rooms.iter().map(|(name, bytes)| format!("{name} ({})", gigabytes(Some(*bytes)))).collect();
    let (rooms, headroom) = (rooms.join(", "), gigabytes(Some(HEADROOM_BYTES)));
    let mut remarks = format!("\nSizes include the draft. FITS leaves {headroom} spare on {rooms}.\n{advice}");
    if let Some(path) = Catalog::user_file() {
        remarks += &format!("\nAdd your own in {}.", path.display());
    }
    terminal.say(&layout::wrap(&remarks, width, ""));
    Ok(())
}

fn wide_table(entries: &[Listed]) -> String {
    let rows =
        entries.iter().map(|it| [&it.name, &it.draft, &it.size, &it.download, &it.fits, &it.note].map(|it| cell(it)));
    let grid = grid(["NAME", "DRAFT", "SIZE", "DOWNLOAD", "FITS", "NOTE"], rows);
    layout::table_with_prose(grid, |column| matches!(column, 2 | 3), UNLIMITED)
}

/// The column of drafts does not fit, so a second table says which models each draft serves.
fn narrow_tables(entries: &[Listed], width: usize) -> String {
    let models = entries.iter().filter(|entry| !entry.draft_only);
    let rows = models.clone().map(|it| [&it.name, &it.size, &it.download, &it.fits, &it.note].map(|it| cell(it)));
    let targets = grid(["NAME", "SIZE", "DOWNLOAD", "FITS", "NOTE"], rows);
    let partners = models.clone().map(|model| &model.draft).filter(|draft| *draft != "-");
    let mut drafts = Vec::new();
    for draft in partners.chain(entries.iter().filter(|entry| entry.draft_only).map(|entry| &entry.name)) {
        if !drafts.contains(&draft) {
            drafts.push(draft);
        }
    }
    let rows = drafts.into_iter().map(|draft| {
        let served = Vec::from_iter(models.clone().filter(|model| model.draft == *draft).map(|model| &*model.name));
        let listed = entries.iter().find(|entry| entry.name == *draft);
        let used_by = if served.is_empty() { String::new() } else { format!("for {}", served.join(", ")) };
        let notes = [&*used_by, listed.map_or("", |entry| &entry.note)];
        let note = Vec::from_iter(notes.into_iter().filter(|note| !note.is_empty())).join("; ");
        let [size, download] = listed.map_or(["?"; 2], |entry| [&entry.size, &entry.download]);
        [draft.as_str(), size, download, &note].map(cell)
    });
    let tables = [targets, grid(["DRAFT", "SIZE", "DOWNLOAD", "NOTE"], rows)];
    tables.map(|table| layout::table_with_prose(table, |column| matches!(column, 1 | 2), width)).join("\n\n")
}

pub fn list_cached(arguments: &ListArguments, terminal: &Terminal) -> Result<()> {
    let items = hub::inventory()?;
    let total = hub::bytes_on_disk(items.iter().flat_map(|item| &item.files));
    if arguments.json {
        return Ok(print_json(&json!({"cached": serde_json::to_value(&items)?, "total_bytes": total}))?);
    }
    if items.is_empty() {
        terminal.say("Nothing is cached. `draftree pull NAME` downloads a model.");
        return Ok(());
    }
    let rows = items.iter().map(|item| {
        let names = if item.names.is_empty() { String::new() } else { format!("{}: ", item.names.join(", ")) };
        let kind = json!(item.kind);
        [&*DecimalBytes(item.bytes).to_string(), kind.as_str().unwrap_or_default(), &(names + &item.address)].map(cell)
    });
    let grid = grid(["SIZE", "KIND", "NAME"], rows);
    writeln!(io::stdout(), "{}", layout::table_with_prose(grid, |column| column == 0, output_width()))?;
    terminal.say(&format!("\n{} in all. `draftree rm NAME` removes a model.", DecimalBytes(total)));
    Ok(())
}

fn grid<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> Grid {
    std::iter::once(header.map(String::from)).chain(rows).map(Vec::from).collect()
}

fn cell(text: &str) -> String {
    printable(&text.replace(['\n', '\t'], " "))
}

impl<'a> Offer<'a> {
    fn new(entry: &'a Entry, catalog: &Catalog, rooms: &'a [Room]) -> Self {
        let mut pair = vec![entry.presence()];
        if let Some(partner) = &entry.partner {
            pair.push(match catalog.get(partner) {
                Some(listed) => listed.presence(),
                None => hub::look_up_draft(partner).map(|draft| draft.presence()).unwrap_or_default(),
            });
        }
        let total =
            |field: fn(&Presence) -> Option<u64>| pair.iter().try_fold(0, |sum, part| field(part)?.checked_add(sum));
        let bytes = total(|part| part.bytes);
        Self {
            name: &entry.name,
            draft_only: entry.draft_only,
            draft: entry.partner.as_deref(),
            bytes,
            download_bytes: total(|part| part.download_bytes),
            cached: pair.iter().all(|part| part.ready),
            fits: bytes.filter(|_| !entry.draft_only).map(|bytes| fits(bytes, rooms)),
            note: &entry.note,
        }
    }
}

impl Listed {
    fn new(offer: &Offer<'_>) -> Self {
        let fits = match offer.fits.as_deref() {
            _ if offer.draft_only => "-".to_owned(),
            None => "?".to_owned(),
            Some([]) => "no".to_owned(),
            Some(devices) => devices.join(", "),
        };
        Self {
            name: offer.name.to_owned(),
            draft_only: offer.draft_only,
            draft: if offer.draft_only { "(is a draft)" } else { offer.draft.unwrap_or("-") }.to_owned(),
            size: gigabytes(offer.bytes),
            download: if offer.cached { "cached".to_owned() } else { gigabytes(offer.download_bytes) },
            fits,
            note: offer.note.to_owned(),
        }
    }
}

fn fits(bytes: u64, rooms: &[Room]) -> Vec<&str> {
    let large_enough = rooms.iter().filter(|(_, room)| bytes <= room.saturating_sub(HEADROOM_BYTES));
    large_enough.map(|(name, _)| name.as_str()).collect()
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
