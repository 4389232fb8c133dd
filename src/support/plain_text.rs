//! Text files as editors and shells really save them. Every text file that a user gives us is decoded here.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::Refusal;

/// The text of a file of at most `limit` bytes. `-` is standard input. Every error is a [`Refusal`] that names the file.
pub fn read(path: &Path, limit: u64) -> Result<String> {
    let bytes = read_bytes(path, limit)?;
    decode(&bytes).map_err(|cause| Refusal(format!("{} {cause}", name(path))).into())
}

/// As [`read`], for a caller that must look at the bytes before they are decoded.
pub fn read_bytes(path: &Path, limit: u64) -> Result<Vec<u8>> {
    let read = || if path == "-" { take(io::stdin(), Vec::new(), limit) } else { take_file(&File::open(path)?, limit) };
    read().map_err(|cause| Refusal(format!("{} cannot be read: {cause:#}", name(path))).into())
}

/// What messages call a file.
pub fn name(path: &Path) -> Cow<'_, str> {
    if path == "-" { "standard input".into() } else { path.to_string_lossy() }
}

/// The bytes of an open file. One that is known to be too large is refused without being read.
pub fn take_file(file: &File, limit: u64) -> Result<Vec<u8>> {
    let length = file.metadata()?.len();
    check_size(length, limit)?;
    take(file, Vec::with_capacity(length as usize), limit)
}

/// Reads `source` to its end into the empty `buffer`, unless it has more than `limit` bytes.
pub fn take(source: impl Read, mut buffer: Vec<u8>, limit: u64) -> Result<Vec<u8>> {
    source.take(limit + 1).read_to_end(&mut buffer)?;
    check_size(buffer.len() as u64, limit)?;
    Ok(buffer)
}

fn check_size(bytes: u64, limit: u64) -> Result<()> {
    ensure!(bytes <= limit, "it is larger than the limit of {} MiB", limit as f64 / f64::from(1 << 20));
    Ok(())
}

/// Decodes UTF-8, or UTF-16 that has a byte-order mark. The mark is dropped, and every line ending becomes LF.
/// An error begins with the number of the line, so that it can follow the file's name.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let text = decode_keeping_line_endings(bytes)?;
    // A lone CR ends a line only in a file that has no other line endings.
    let ending = if text.contains('\n') { "\r\n" } else { "\r" };
    // A tool that adds a byte-order mark does not always look whether there is one already.
    Ok(text.trim_start_matches('\u{feff}').replace(ending, "\n"))
}

/// For text that is used while it arrives: drops a byte-order mark, and turns UTF-16 that has one into UTF-8.
pub fn transcoded(source: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source)
}

/// As [`decode`], but UTF-8 is never copied. This is for a file so large that a copy would matter.
pub fn decode_keeping_line_endings(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    let line_of = |character| text.find(character).map(|at| 1 + text[..at].matches('\n').count());
    if let Some(line) = line_of('\0') {
        bail!(
            "line {line}: this is not text, as it holds NUL bytes. If it is UTF-16 with no byte-order mark, save it as UTF-8"
        );
    }
    if is_malformed {
        let line = line_of(char::REPLACEMENT_CHARACTER).unwrap_or(1);
        bail!("line {line}: this is not text in {}; save it as UTF-8", encoding.name());
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::decode;

    #[test]
    fn every_way_to_save_a_text_reads_alike() {
        let pieces = ["a", " ", "\n", "é", "語", "😀", "\u{fffd}", "\t"];
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..500 {
            let text: String = (0..random.random_range(0..12)).map(|_| *pieces.choose(&mut random).unwrap()).collect();
            for saved in ["\n", "\r\n", "\r"].map(|ending| text.replace('\n', ending)) {
                let marked = format!("\u{feff}{saved}");
                let wide = |bytes: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
                let narrow = [&saved, &marked, &format!("\u{feff}{marked}")].map(|text| text.as_bytes().to_vec());
                for bytes in narrow.into_iter().chain([wide(u16::to_le_bytes), wide(u16::to_be_bytes)]) {
                    assert_eq!(decode(&bytes).unwrap(), text, "{bytes:?}");
                }
            }
        }
    }
}
