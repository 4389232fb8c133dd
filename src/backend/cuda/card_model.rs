//! The table of real cards, from their makers' data sheets. It lets checks stand in for cards that are not at hand; on a
//! real card every limit comes from the driver.

use anyhow::Result;

use crate::support::refuse;

/// The emulator in `tests/emulator` reads the same file.
const TABLE: &str = include_str!("cards.csv");

#[derive(Clone, Copy, Debug)]
pub struct CardModel {
    pub name: &'static str,
    pub title: &'static str,
    /// The compute capability without its dot.
    pub architecture: u32,
    pub multiprocessors: usize,
    /// The most shared memory that a block may take.
    pub shared_bytes: usize,
    pub l2_bytes: usize,
    pub memory_bytes: u64,
    pub is_integrated: bool,
}

impl CardModel {
    pub fn named(name: &str) -> Result<Self> {
        let Some(model) = Self::all().find(|model| model.name.eq_ignore_ascii_case(name)) else {
            let names = Vec::from_iter(Self::all().map(|model| model.name));
            refuse!("there is no card {name:?} in the table, which has {}", names.join(", "));
        };
        Ok(model)
    }

    fn all() -> impl Iterator<Item = Self> {
        TABLE.lines().skip(1).map(|row| {
            let cells = Vec::from_iter(row.split(','));
            let number = |column: usize| cells[column].parse::<usize>().expect("the table's later columns are numbers");
            Self {
                name: cells[0],
                title: cells[1],
                architecture: number(2) as u32,
                multiprocessors: number(3),
                shared_bytes: number(4) << 10,
                l2_bytes: number(5) << 10,
                memory_bytes: (number(6) as u64) << 30,
                is_integrated: number(7) != 0,
            }
        })
    }
}
