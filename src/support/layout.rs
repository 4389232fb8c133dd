//! Tables and paragraphs that fit a terminal of a given width.

use comfy_table::{CellAlignment, Table, presets};
use console::measure_text_width;

/// The width of output that goes to a file or a pipe.
pub const UNLIMITED: usize = usize::MAX;
const GAP: usize = 2;
/// A column of prose is never wrapped to less than this.
const NARROWEST_PROSE: usize = 16;

/// The header, and then the rows. All have the same number of cells.
pub type Grid = Vec<Vec<String>>;

/// Columns with no rules between them. Those for which `is_number` holds are aligned to the right.
pub fn table(grid: Grid, is_number: impl Fn(usize) -> bool) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING).add_rows(grid);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, GAP as u16));
        column.set_cell_alignment(if is_number(index) { CellAlignment::Right } else { CellAlignment::Left });
    }
    table.trim_fmt()
}

/// A table of `names` columns of names and then numbers. One that is too wide becomes several, each with the names.
pub fn split_table(grid: &Grid, names: usize, width: usize) -> String {
    let widths = column_widths(grid);
    let mut parts = vec![Vec::from_iter(0..names)];
    for column in names..widths.len() {
        let last = parts.last_mut().expect("there is a first part");
        if last.len() == names || last.iter().map(|&at| widths[at] + GAP).sum::<usize>() + widths[column] <= width {
            last.push(column);
        } else {
            parts.push((0..names).chain([column]).collect());
        }
    }
    let cells = |part: &Vec<usize>| grid.iter().map(|row| part.iter().map(|&at| row[at].clone()).collect()).collect();
    Vec::from_iter(parts.iter().map(|part| table(cells(part), |column| column >= names))).join("\n\n")
}

/// A table whose last column is prose, which is wrapped to the room that the others leave.
pub fn table_with_prose(mut grid: Grid, is_number: impl Fn(usize) -> bool, width: usize) -> String {
    let taken: usize = column_widths(&grid).iter().rev().skip(1).map(|width| width + GAP).sum();
    for prose in grid.iter_mut().filter_map(|row| row.last_mut()) {
        *prose = wrap(prose, width.saturating_sub(taken).max(NARROWEST_PROSE), "");
    }
    table(grid, is_number)
}

/// Breaks each line at spaces, and starts the further lines with `indent`. A word, such as a path, is never broken.
pub fn wrap(text: &str, width: usize, indent: &str) -> String {
    let wrap_line = |line: &str| {
        let (mut wrapped, mut used) = (String::new(), None);
        for word in line.split(' ') {
            let length = measure_text_width(word);
            let (separator, start) = match used {
                None => (String::new(), 0),
                Some(used) if used + 1 + length <= width => (" ".to_owned(), used + 1),
                Some(_) => (format!("\n{indent}"), indent.len()),
            };
            wrapped.extend([&*separator, word]);
            used = Some(start + length);
        }
        wrapped
    };
    Vec::from_iter(text.split('\n').map(wrap_line)).join("\n")
}

pub fn fits(text: &str, width: usize) -> bool {
    text.lines().all(|line| measure_text_width(line) <= width)
}

fn column_widths(grid: &Grid) -> Vec<usize> {
    let widest =
        |column: usize| grid.iter().map(|row: &Vec<String>| measure_text_width(&row[column])).max().unwrap_or(0);
    (0..grid.first().map_or(0, Vec::len)).map(widest).collect()
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    #[test]
    fn fitting_loses_no_word_and_no_cell() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..300 {
            let width = random.random_range(30..100);
            let words: Vec<_> = (0..24).map(|at| format!("{at}{}", "語".repeat(random.random_range(1..6)))).collect();
            let wrapped = wrap(&words.join(" "), width, "  ");
            assert!(fits(&wrapped, width) && wrapped.split_whitespace().eq(&words), "{wrapped}");
            let tables = split_table(&words.chunks(8).map(<[_]>::to_vec).collect(), 1, width);
            let is_shown = |word: &String| tables.split_whitespace().any(|shown| shown == word);
            assert!(fits(&tables, width) && words.iter().all(is_shown), "{tables}");
        }
    }
}
